"""The reward by step, as the coordinates of a chart."""

import math
from collections.abc import Mapping
from typing import Any

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 860, 12, 232
_MOST_TICKS = 6


def curve(history: Mapping[int, Mapping[str, float]]) -> dict[str, Any] | None:
    def series(name: str) -> dict[int, float]:
        return {n: m[name] for n, m in history.items() if math.isfinite(m.get(name, math.nan))}

    # Prompt tuning's `reward` mixes all its candidates.
    training, held_out = series("best_reward") or series("reward"), series("val_reward")
    if len(steps := training.keys() | held_out.keys()) < 2:
        return None
    errors = dict.fromkeys(held_out, 0.0) | series("val_error")
    bars = {n: (value - errors[n], value + errors[n]) for n, value in held_out.items()}
    values = [*training.values(), *(end for bar in bars.values() for end in bar)]
    levels, last = _ticks(min(values), max(values)), max(steps)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return {
        "training": " ".join(f"{x(n)},{y(value)}" for n, value in training.items()),
        "held_out": " ".join(f"{x(n)},{y(value)}" for n, value in held_out.items()),
        "points": [
            (x(n), y(v), *map(y, bars[n]), f"step {n}: {v:.3f}") for n, v in held_out.items()
        ],
        "levels": [(y(value), f"{value:g}") for value in levels],
        "steps": [(x(n), int(n)) for n in _ticks(0, last) if n <= last and n == int(n)],
        "left": _LEFT,
        "right": _RIGHT,
    }


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if math.isclose(low, high, abs_tol=1e-9):
        low, high = low - 0.5 - abs(low) / 100, high + 0.5
    unit = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * _MOST_TICKS >= high - low)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
