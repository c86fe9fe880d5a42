"""The loss scale, as pure functions over a pytree state."""
