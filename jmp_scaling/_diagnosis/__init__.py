"""`diagnose`: why a mixed-precision pass is not finite or is far from float32, and what to do."""
