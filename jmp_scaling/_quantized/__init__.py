"""8-bit and 4-bit arrays: quantizing, storing and multiplying them, and 8-bit optimizer state."""
