"""Finding out why a pass is not finite, and how near it comes to the limits."""
