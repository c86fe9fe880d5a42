"""`explain` and `fp8_kernels`, and the tables that every report is printed with."""
