"""Helpers for pytrees, tracing and devices. Imports nothing else from the package."""
