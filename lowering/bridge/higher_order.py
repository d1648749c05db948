"""What the higher-order ops mean, for the interpreter. A subgraph arrives as a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import _higher_order_ops

from lowering.bridge.operators import Unavailable
from lowering.ir.graph import Node

Body = Callable[..., Any]
# PyTorch's own definitions of these call nothing but the subgraphs and operators that they are given.
_AS_IN_TORCH = ("auto_functionalized", "auto_functionalized_v2", "out_dtype", "flex_attention")


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def while_loop(condition: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    def holds() -> bool:
        result = condition(*carried, *extra)
        return bool(result[0] if isinstance(result, tuple) else result)

    if not holds():  # as in PyTorch, a loop that never turns returns new memory
        return tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in carried)
    carried = body(*carried, *extra)
    while holds():
        carried = body(*carried, *extra)
    return tuple(carried)


def _stacked(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True))


def _map(body: Body, mapped: Sequence[torch.Tensor], extra: Sequence[Any]) -> Any:
    return _stacked([body(*row, *extra) for row in zip(*mapped, strict=True)])


def _scan(body: Body, carried: Sequence[Any], mapped: Sequence[torch.Tensor], extra: Sequence[Any]) -> Any:
    rows = []
    for row in zip(*mapped, strict=True):
        results = body(*carried, *row, *extra)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return (*carried, *_stacked(rows))


def _associative_scan(body: Body, mapped: Sequence[torch.Tensor], extra: Sequence[Any]) -> Any:
    if len(mapped[0]) < 2:  # here PyTorch returns the operands themselves
        return tuple(mapped)
    rows: list[Any] = []
    for row in zip(*mapped, strict=True):
        rows.append(body(*rows[-1], *row, *extra) if rows else row)
    return _stacked(rows)


def _autocast(here: str, device: str, dtype: Any, enabled: bool, cached: bool | None, body: Body, *args: Any) -> Any:
    if device != here and enabled:
        raise Unavailable(f"a region under autocast for {device} cannot be run on the {here.upper()}")
    with torch.autocast("cpu" if here == "meta" else here, dtype if enabled else None, enabled, cached):
        return body(*args)


def _with_effects(token: torch.Tensor, op: Body, *args: Any, **kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


_MEANINGS: dict[str, Body] = {
    "cond": _cond,
    "while_loop": while_loop,
    "map_impl": _map,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "wrap_with_set_grad_enabled": lambda enabled, body, *args: body(*args),
    "wrap": lambda body, *args: body(*args),
    "invoke_subgraph": lambda body, name, *args: body(*args),
    "hints_wrapper": lambda body, args, kwargs, hints: body(*args, **(kwargs or {})),
    "with_effects": _with_effects,
}


def resolve(node: Node, device: str = "cpu") -> Body:
    name = node.op.removeprefix("higher_order.")
    if name == "wrap_with_autocast":
        return partial(_autocast, device)
    if name in _MEANINGS:
        return _MEANINGS[name]
    if name in _AS_IN_TORCH and name in _higher_order_ops:
        return _higher_order_ops[name]
    raise Unavailable(f"the higher-order op {name} cannot be run here")


def find_registered(name: str) -> Any:
    """PyTorch's own higher-order op of this name, or None."""
    return _higher_order_ops.get(name)
