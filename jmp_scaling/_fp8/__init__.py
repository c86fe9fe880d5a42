"""Kept so that old pickles open."""
