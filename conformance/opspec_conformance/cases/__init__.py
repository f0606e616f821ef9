"""The generated cases. A `Family` describes one op, and `strata` aims it at each kind of fault."""

from opspec_conformance.cases.family import Family

__all__ = ["Family"]
