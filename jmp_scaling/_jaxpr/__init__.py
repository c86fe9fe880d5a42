"""All that the package knows of jaxprs, of JAX's primitives and of how its versions differ."""
