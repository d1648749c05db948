"""Say in one path what several module paths or weight names have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod
from os.path import commonprefix
from typing import TypeVar

T = TypeVar("T")
_DIGITS = re.compile(r"([0-9]{1,9})")


def pattern_of(path: str) -> str:
    return _DIGITS.sub("0", path)


def common_module(paths: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    return ".".join(commonprefix([path.split(".") for path in set(paths)]))


def fold_paths(rows: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Merge the rows that say the same of paths that differ only in their numbers."""
    groups: dict[tuple[str, T], list[str]] = {}
    for path, entry in rows:
        groups.setdefault((pattern_of(path), entry), []).append(path)
    return [(joined(paths), entry) for (_, entry), paths in groups.items()]


def joined(paths: Sequence[str]) -> str:
    """Paths that differ only in their numbers, as one: "layers.{0-29}.mlp"."""
    if len(distinct := set(paths)) == 1:
        return paths[0]
    columns = [set(column) for column in zip(*map(_DIGITS.split, distinct), strict=True)]
    text = "".join(min(words) if len(words) == 1 else f"{{{spans(set(map(int, words)))}}}" for words in columns)
    return text if prod(map(len, columns)) == len(distinct) else f"{len(distinct):,} of {text}"


def spans(numbers: Iterable[int]) -> str:
    """Numbers as "0-3,7"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
