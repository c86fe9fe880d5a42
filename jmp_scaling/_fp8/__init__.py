"""Scaled FP8 arrays and matmuls."""
