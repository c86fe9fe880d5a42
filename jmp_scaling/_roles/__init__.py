"""What each matmul computes: a weight product, attention, a head, a router, and so on."""
