import os
import sys

# Backend files get such names, and `python -m` would take them for the libraries that we import.
_LIBRARIES = ("numpy", "torch", "paddle", "jax", "onnx", "onnxruntime")

if __name__ == "__main__":
    if sys.path[0] == os.getcwd() and any(os.path.isfile(f"{name}.py") for name in _LIBRARIES):
        sys.path.append(sys.path.pop(0))

    from opspec_conformance.cli import main

    main()
