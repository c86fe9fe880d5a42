"""Patterns: groups of equations that run faster, or in less memory, if rewritten together."""
