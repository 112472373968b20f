"""From a definition to Triton: a loop nest, the rules that transform it, and one printer."""
