"""Running ops: backends, the rules in front of them, and the frameworks that own tensors."""
