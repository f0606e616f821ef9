"""A named way to get a result wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opspec.spec.call import Call
from opspec.spec.dtypes import Array


@dataclass(frozen=True)
class Cause:
    id: str  # short and stable, as users type it
    text: str

    def __str__(self) -> str:
        return f"{self.text} [{self.id}]"


# Given a call and a wrong result: the call that would have been answered that way, the
# values that the convention gives, or simply whether the result fits it. None if it cannot apply.
Convention = Callable[[Call, dict[str, Any]], Call | dict[str, Array] | bool | None]
Conventions = dict[Cause, Convention]
