"""optax transformations: loss scaling, clipping, 16-bit weights and 8-bit optimizer state."""
