"""Shared by the tests: small ONNX graphs, definitions with their oracles, and stand-ins."""
