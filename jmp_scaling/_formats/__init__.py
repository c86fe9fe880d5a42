"""Number formats as data, and rounding arrays into them."""
