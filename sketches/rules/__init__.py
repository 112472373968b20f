"""Sketch rules: each takes a nest and a source of choices, and returns a nest.

A rule looks at which axes each operand reads, never at an operator's name.
"""
