"""Looking into a network: verifying, profiling, exporting and editing kernels, and reports."""
