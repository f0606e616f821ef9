"""Decide whether two graphs are the same function, by replaying both in float64."""
