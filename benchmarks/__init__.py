"""Speed against PyTorch and NVIDIA's libraries. Run each module with `python -m`."""
