"""Running a matmul and what follows it one block of rows at a time."""
