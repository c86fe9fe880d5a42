"""Rewrites of how weights and their gradients are stored and cast."""
