"""Computations spelled out in ops and primitives, which building does not execute."""
