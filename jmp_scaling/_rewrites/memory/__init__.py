"""Rewrites of what the backward pass keeps."""
