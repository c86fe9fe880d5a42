"""Rewrites that let patterns see through calls."""
