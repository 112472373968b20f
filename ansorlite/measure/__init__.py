"""Checking kernels against an independent reference, and timing them on Ray workers."""
