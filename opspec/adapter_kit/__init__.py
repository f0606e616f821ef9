"""What only the framework adapters share. Nothing here needs a framework."""
