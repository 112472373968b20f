"""PyTorch's operators, rewritten until the ONNX exporter keeps the meaning of each."""
