"""Scaled gradients and the jitted train step."""
