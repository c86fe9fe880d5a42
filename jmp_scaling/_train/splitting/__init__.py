"""Splitting a batch into micro-batches and over devices, with the whole batch's gradient."""
