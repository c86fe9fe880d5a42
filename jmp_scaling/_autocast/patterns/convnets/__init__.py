"""Patterns that save passes over memory between 16-bit convolutions."""
