"""Annotations live in the one metadata entry that survives a stock load and save: `custom`, as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.codec.text import checked, shallow, without
from lowering.ir.graph import Node, Value, map_values

KEY = "lower_model"
VERSION = 1
_REFERENCE = "$value"


def decode(node: Node, values: Mapping[str, Value]) -> None:
    """Move annotations from a node's metadata to the node. A name that no value has stays as it is spelt."""
    custom = shallow(json.loads(node.metadata["custom"] or "{}"))
    if not isinstance(custom, dict) or KEY not in custom:
        return
    if checked(custom[KEY]["version"], int) > VERSION:
        raise BadInput("the annotations were written by a newer lower-model", hint="upgrade lower-model")
    for key, data in without(custom.pop(KEY), "version").items():
        node.annotate(key, _resolve(data, values))
    node.metadata = without(node.metadata, "custom") | ({"custom": json.dumps(custom)} if custom else {})


def _resolve(data: Any, values: Mapping[str, Value]) -> Any:
    if isinstance(data, list):
        return [_resolve(item, values) for item in data]
    if not isinstance(data, dict):
        return data
    if data.keys() == {_REFERENCE}:
        return values.get(data[_REFERENCE], data)
    return {key: _resolve(item, values) for key, item in data.items()}


def encode(node: Node) -> Mapping[str, str]:
    """A node's metadata, with its annotations."""
    if not node.annotations:
        return node.metadata
    custom = json.loads(node.metadata.get("custom") or "{}")
    if not isinstance(custom, dict):
        raise CannotLower(
            "a node cannot be annotated", problems=[Problem("its custom metadata is not a dictionary", node.site)]
        )
    custom[KEY] = {"version": VERSION} | map_values(node.annotations, lambda value: {_REFERENCE: value.name})
    return {**node.metadata, "custom": json.dumps(custom)}
