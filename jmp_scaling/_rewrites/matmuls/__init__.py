"""The downcast matmul, and rewrites of dense layers."""
