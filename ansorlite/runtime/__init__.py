"""Running plans on a GPU or in Triton's interpreter; building, saving and loading them."""
