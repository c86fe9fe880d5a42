"""Rewrites of convolutional networks."""
