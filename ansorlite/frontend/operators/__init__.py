"""One small function for each ONNX operator. Importing a module registers its operators."""

from ansorlite.frontend.operators import (
    arithmetic,
    indexing,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = ["arithmetic", "indexing", "products", "reductions", "shapes", "windows"]
