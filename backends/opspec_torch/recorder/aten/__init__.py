"""torch's ATen operators, spelled out in the spec's ops and primitives."""
