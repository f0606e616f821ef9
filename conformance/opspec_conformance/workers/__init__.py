"""Processes that each load one backend and run jobs on it, so that it cannot harm a command."""
