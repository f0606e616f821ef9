"""What JAX layers are built from."""
