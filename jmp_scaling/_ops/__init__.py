"""Differentiable operations in narrow formats, as plain functions of arrays."""
