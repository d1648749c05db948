"""A call's nested arguments and results, to and from flat lists. Nothing that a call spec names is imported."""

from __future__ import annotations

import json
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from lowering.errors import BadInput
from lowering.ir.trees import MAPPINGS, SEQUENCES, Tree

_NAMED_TUPLE = "collections.namedtuple"
_PLAIN: dict[str | None, Any] = dict(zip((*SEQUENCES, *MAPPINGS), (tuple, list, dict, OrderedDict), strict=True))


class Fields(dict[str, Any]):
    """Stands in for a result whose class this process has not registered, such as a `ModelOutput`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def flatten(tree: Tree, names: Sequence[str] | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of a call. An argument that was positional at export may also be given by its name."""
    positional, keywords = tree.children
    count = len(positional.children)
    expected = [*(names[:count] if names else (f"arg_{at}" for at in range(count))), *keywords.keys]
    given = dict(zip(expected[:count], args, strict=False))
    if len(args) > count or not given.keys().isdisjoint(kwargs) or {*given, *kwargs} != set(expected):
        signature = ", ".join([*expected[:count], *(f"{key}=" for key in keywords.keys)])
        call = ", ".join([f"{len(args)} positional", *(f"{key}=" for key in kwargs)])
        raise BadInput(f"the program takes ({signature}), not ({call})")
    given |= kwargs
    subtrees = zip(expected, (*positional.children, *keywords.children), strict=True)
    return [leaf for name, subtree in subtrees for leaf in _leaves(given[name], subtree, name)]


def _leaves(item: Any, tree: Tree, path: str) -> Iterator[Any]:
    if tree.type is None:
        yield item
        return
    children: Sequence[Any] | None = None
    if tree.type not in _PLAIN and type(item) in pytree.SUPPORTED_NODES:
        children = pytree.SUPPORTED_NODES[type(item)].flatten_fn(item)[0]
    if isinstance(item, Mapping) and (tree.type in MAPPINGS or _is_named(tree)):
        children = [item[key] for key in tree.keys] if set(item) == set(tree.keys) else None
    elif isinstance(item, tuple | list) and tree.type not in MAPPINGS:
        children = item
    if children is None or len(children) != len(tree.children):
        raise BadInput(f"the argument {path} must be a {tree.type} with the entries {list(tree.keys)}")
    for key, child, subtree in zip(tree.keys, children, tree.children, strict=True):
        yield from _leaves(child, subtree, f"{path}[{key!r}]")


def _is_named(tree: Tree) -> bool:
    return any(isinstance(key, str) for key in tree.keys)


def unflatten(tree: Tree, leaves: Iterator[Any], named_tuples: Mapping[str, Sequence[str]]) -> Any:
    if tree.type is None:
        return next(leaves)
    children = [unflatten(child, leaves, named_tuples) for child in tree.children]
    if tree.type in _PLAIN:
        return _PLAIN[tree.type](zip(tree.keys, children, strict=True) if tree.type in MAPPINGS else children)
    if tree.type == _NAMED_TUPLE:
        tree_class = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(tree.context)
        if tree_class is None or not hasattr(tree_class, "_fields"):
            fields = named_tuples.get(tree.context) or [f"_{at}" for at in tree.keys]
            return namedtuple("Result", fields, rename=True)(*children)
        return tree_class(*children)
    tree_class = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(tree.type)
    # A type's own reader of contexts may import what the file names, as that of defaultdict does.
    if tree_class is not None and pytree.SUPPORTED_SERIALIZED_TYPES[tree_class].from_dumpable_context is None:
        return pytree.SUPPORTED_NODES[tree_class].unflatten_fn(children, json.loads(tree.context))
    return Fields(zip(tree.keys, children, strict=True)) if _is_named(tree) else tuple(children)
