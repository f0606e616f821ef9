"""Draws speed/plot.svg from the `opspec bench --json` reports beside it."""

import json
import math
from html import escape
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "speed"
REPORTS = ("steps.json", "ops.json")
# Ours, whom it is compared with, and the colour and the corner radius of its mark.
PAIRS = (
    ("torch-native", "torch", "#d55e00", 5),
    ("torch-native", "torch.compile", "#e69f00", 0),
    ("paddle-native", "paddle", "#0072b2", 5),
    ("jax-native", "jax.jit", "#009e73", 0),
)
WIDTH, LEFT, RIGHT, TOP, ROW = 820, 300, 800, 46, 20


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<path d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}" stroke="{colour}"/>'


def mark(x: float, y: float, colour: str, radius: int) -> str:
    box = f'x="{x - 4.5:.1f}" y="{y - 4.5:.1f}" width="9" height="9"'
    return f'<rect {box} rx="{radius}" fill="{colour}" fill-opacity="0.85"/>'


def speedups(result: dict[str, Any]) -> list[tuple[float, str, int]]:
    seconds = result["seconds"]
    return [
        (seconds[stock] / seconds[ours], colour, radius)
        for ours, stock, colour, radius in PAIRS
        if ours in seconds and stock in seconds
    ]


def plot(results: list[dict[str, Any]]) -> str:
    powers = [math.log2(found[0]) for result in results for found in speedups(result)]
    low, high = min(-1, math.floor(min(powers))), math.ceil(max(powers))
    bottom = TOP + ROW * len(results)

    def x(speedup: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(speedup) - low) / (high - low)

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="M{LEFT} {TOP}H{x(1):.0f}V{bottom}H{LEFT}z" fill="#fbe9e7"/>',
        text(LEFT - 12, 24, "Compared with:", "end"),
        text((LEFT + RIGHT) / 2, bottom + 36, "Speed-up of the native kernels", "middle"),
        text(x(1) - 4, TOP - 4, "slower", "end"),
        text(x(1) + 4, TOP - 4, "faster"),
    ]
    for index, (_, stock, colour, radius) in enumerate(PAIRS):
        left = LEFT + 10 + 125 * index
        parts += [mark(left, 20, colour, radius), text(left + 10, 24, stock)]
    for speedup in (2.0**power for power in range(low, high + 1)):
        parts.append(line(x(speedup), TOP, x(speedup), bottom, "#333" if speedup == 1 else "#ddd"))
        parts.append(text(x(speedup), bottom + 16, f"{speedup:g}x", "middle"))
    for index, result in enumerate(results):
        y = TOP + ROW * (index + 0.5)
        parts.append(text(LEFT - 12, y + 4, f"{result['problem']} {result['layout']}", "end"))
        parts.append(line(LEFT, y, RIGHT, y, "#eee"))
        parts += [mark(x(speedup), y, *style) for speedup, *style in speedups(result)]
    size = f'width="{WIDTH}" height="{bottom + 48}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    reports = [json.loads((FOLDER / name).read_text()) for name in REPORTS]
    rows = [result for report in reports for result in report["results"]]
    (FOLDER / "plot.svg").write_text(plot(rows))
