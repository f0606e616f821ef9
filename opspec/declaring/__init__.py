"""An op from a reference function and the names of its axes."""
