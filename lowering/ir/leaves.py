"""Walk nested arguments and results, whatever their leaves are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowering.ir.types import Device


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild tuples, named ones too, lists and dicts."""
    container = type(tree)
    if container is dict:
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if container is Device or not isinstance(tree, tuple | list):
        return change(tree)
    items = [map_leaves(item, change) for item in tree]
    return container(*items) if hasattr(container, "_fields") else items if container is list else tuple(items)


def strict_key(tree: Any) -> Any:
    """Hashable, and telling apart what Python takes for equal: 1, 1.0 and True; 0.0 and -0.0."""
    if isinstance(tree, dict):
        return dict, strict_key(tuple(tree.items()))
    if isinstance(tree, tuple | list):
        return type(tree), *map(strict_key, tree)
    return (type(tree), repr(tree)) if isinstance(tree, bool | float | complex) else tree


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return leaves
