"""Rewrites of an imported graph that keep quantized values narrow."""

from ansorlite.frontend.narrow.passes import keep_narrow

__all__ = ["keep_narrow"]
