"""Building and launching kernels, on a GPU or in Triton's interpreter; saving and loading."""
