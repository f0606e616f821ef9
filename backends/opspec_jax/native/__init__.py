"""The glue between this framework and our own kernels."""
