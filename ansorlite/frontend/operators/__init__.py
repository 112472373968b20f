"""One small function for each ONNX operator. Importing a module registers its operators."""

from ansorlite.frontend.operators import (  # noqa: F401
    arithmetic,
    caches,
    control,
    fused,
    grouped_query,
    indexing,
    ordering,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    scatters,
    selection,
    sequences,
    shapes,
    spectra,
    windows,
)
