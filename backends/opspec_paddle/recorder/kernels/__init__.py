"""Paddle's kernels and operators, spelled out in the spec's ops and primitives."""
