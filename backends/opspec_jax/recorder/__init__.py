"""`opspec_jax.record`: stage a function as a jaxpr, and run that equation by equation."""
