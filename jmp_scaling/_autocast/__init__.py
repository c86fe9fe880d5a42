"""`autocast`: choosing a precision for each matmul, and rewriting the jaxpr to match."""
