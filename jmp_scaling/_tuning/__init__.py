"""Finding the cheapest precision for each matmul."""
