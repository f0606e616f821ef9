"""Compare two traces that hold calls and no graph: format 1, and what `opspec.record` writes."""
