"""Autocast: tracing a function and rewriting its matmuls."""
