"""optax transformations: loss scaling, clipping and 16-bit weights."""
