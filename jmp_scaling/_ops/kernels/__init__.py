"""Device kernels, one in each file. `kernel.py` has their interface and the selection logic."""
