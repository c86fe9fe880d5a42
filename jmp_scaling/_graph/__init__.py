"""Jaxprs as graphs: dataflow analysis, and evaluation in other ways than as written."""
