"""What a cast did to each weight, and how far the results may move."""

from __future__ import annotations

from collections import Counter
from math import sqrt
from typing import TYPE_CHECKING

from lowering.errors import Problem
from lowering.passes.base import Changes
from lowering.support.sections import Table, plural, size_text

if TYPE_CHECKING:
    from lowering.passes.cast.layers import Layers, Tie


# The relative error that rounding to a format gives a tensor whose numbers are in its normal range.
_NOISE = {"float8_e4m3fn": 0.027, "float8_e5m2": 0.053, "bfloat16": 0.0017, "float16": 0.00021}
_NOISE |= {"int8": 0.01, "int4": 0.1}  # for rows or groups whose peak is a few times their mean size
_WORST_SHOWN = 5


def error_bound(storage: str, count: int) -> float:
    """The layers' errors are independent, so they add as squares, until residual paths and norms level them off.

    It follows from the format alone. One drawn from the measured errors would excuse a cast that ruins the weights.
    """
    return float(f"{_NOISE[storage] * min(1 + 1.5 * sqrt(count), 8):.2g}")


def changes_of(
    storage: str, is_scaled: bool, layers: Layers, errors: dict[Tie, float], kept: dict[Tie, int]
) -> Changes:
    def name(tie: Tie) -> str:
        return layers.name(tie.values[0])

    worst = sorted(errors, key=lambda tie: -errors[tie])
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tie, size in kept.items():
        reason = "cannot be cast" if tie.is_obstacle else tie.reason
        counts[reason] += 1
        sizes[reason] += size
    changes = Changes("stored no weight in a smaller dtype")
    changes.tables = [
        Table(
            "Worst layers",
            ("weight", "relative error"),
            [(name(tie), f"{errors[tie]:.2g}") for tie in worst[:_WORST_SHOWN]],
        ),
        Table(
            "Left as they were",
            ("why", "tensors", "size"),
            [(reason, counts[reason], size_text(size)) for reason, size in sizes.most_common()],
        ),
    ]
    changes.data = {
        "storage": storage,
        "scale": "channel" if is_scaled else "none",
        "cast": [{"weights": list(map(layers.name, tie.values)), "error": errors[tie]} for tie in worst],
        "kept": [{"weights": list(map(layers.name, tie.values)), "reason": tie.reason} for tie in kept],
    }
    for tie in (tie for tie in kept if tie.is_obstacle):
        site = next((node.site for value in tie.values for node in value.uses if node is not value.graph.sink), None)
        changes.left.append(Problem(f"{name(tie)} stays {tie.values[0].tensor.dtype}: {tie.reason}", site))
    if ruined := [tie for tie in worst if tie.channels is not None and errors[tie] > 4 * _NOISE[storage]]:
        cure = "; a smaller group= helps" if "int" in storage else "" if is_scaled else "; scale=channel keeps them"
        changes.warnings.append(
            f"in {plural(len(ruined), 'weight')}, many numbers are too small for {storage} "
            f"({name(ruined[0])} changes by {errors[ruined[0]]:.0%}){cure}"
        )
    return changes
