"""A model as C source, kernels and weights, which need neither Python nor torch."""
