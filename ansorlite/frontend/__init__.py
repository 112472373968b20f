"""ONNX to a graph of definitions, and the passes that choose how tensors are stored."""
