"""The printer: the only code that writes Triton."""

from ansorlite.sketches.printer.kernel import print_kernel

__all__ = ["print_kernel"]
