"""`tune`: the cheapest precision for each matmul that keeps the error within a budget."""
