"""What is computed: index arithmetic, expressions, tensors, definitions and graphs."""
