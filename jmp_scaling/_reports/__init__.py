"""Reports on what precision is doing."""
