"""Rewrites of an output layer and its loss."""
