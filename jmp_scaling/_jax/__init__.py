"""What the package knows of JAX's primitives and versions, and its own primitives."""
