"""The size and the axes of an error map. templates/check.html draws it."""

import math
from dataclasses import dataclass

from opspec_conformance.engine.outcome import ErrorMap

_CELL, _WIDTH, _HEIGHT = 18, 800, 192  # pixels: the most for a cell, and for the map
_LINE, _LETTER = 18, 7.5  # pixels that a label needs


@dataclass(frozen=True)
class Frame:
    """Pixels. A tick is its distance from the map's top left corner, and its label."""

    left: int
    width: int
    height: int
    across: list[tuple[float, str]]
    down: list[tuple[float, str]]
    elements_in_a_cell: int


def frame_of(errors: ErrorMap) -> Frame:
    """The last axis runs across. The others are flattened, and run down."""
    *leading, last = [max(size, 1) for size in errors.shape] or [1]
    rows, columns = len(errors.rows), max(len(errors.rows[0]), 1)
    row_step, column_step = -(-math.prod(leading) // rows), -(-last // columns)
    width, height = min(columns * _CELL, _WIDTH), min(rows * _CELL, _HEIGHT)
    across = [
        (place, str(cell * column_step))
        for cell, place in _ticks(columns, width, _LETTER * (len(str(last)) + 1))
    ]
    down = [
        (place, _row_name(cell * row_step, leading))
        for cell, place in _ticks(rows, height, _LINE)
        if leading
    ]
    left = round(_LETTER * max((len(label) for _, label in down), default=0)) + 8
    return Frame(left, width, height, across, down, row_step * column_step)


def _ticks(cells: int, length: int, room: float) -> list[tuple[int, float]]:
    """The centre of every first, second, fourth... cell, so that each label has its room."""
    every = 1
    while every * length / cells < room:
        every *= 2
    return [(cell, round((cell + 0.5) * length / cells, 1)) for cell in range(0, cells, every)]


def _row_name(row: int, sizes: list[int]) -> str:
    index: list[int] = []
    for size in reversed(sizes):
        row, position = divmod(row, size)
        index.insert(0, position)
    return f"[{', '.join(map(str, index))}, :]"
