"""Say in one path what several module paths or weight names have in common."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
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


def fold_paths(rows: Iterable[tuple[str, T]], among: Collection[str] = ()) -> list[tuple[str, T]]:
    """Merge the rows that say the same of paths that differ only in their numbers.

    Where they are all such paths `among` the given ones, a glob and a count stand for them: "layers.*.mlp x30".
    """
    groups: dict[tuple[str, T], list[str]] = {}
    for path, entry in rows:
        groups.setdefault((pattern_of(path), entry), []).append(path)
    alike: dict[str, list[str]] = {}
    for path in among:
        alike.setdefault(pattern_of(path), []).append(path)

    @cache
    def matches(pattern: str, varies: tuple[bool, ...]) -> Counter[str]:
        return Counter(_glob(path, varies) for path in alike.get(pattern, ()))

    def name(pattern: str, paths: list[str]) -> str:
        varies = tuple(len(set(column)) > 1 for column in zip(*map(_DIGITS.split, paths), strict=True))
        glob = _glob(paths[0], varies)
        return (
            f"{glob} x{len(paths)}" if any(varies) and matches(pattern, varies)[glob] == len(paths) else joined(paths)
        )

    return [(name(pattern, paths), entry) for (pattern, entry), paths in groups.items()]


def _glob(path: str, varies: Sequence[bool]) -> str:
    return "".join("*" if is_open else word for word, is_open in zip(_DIGITS.split(path), varies, strict=True))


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
