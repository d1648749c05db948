"""Run the calls by which an export opens and closes `torch.vmap`. They are no operators, and they hold state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _functorch

from lowering.bridge import operators
from lowering.bridge.recorder import trusted
from lowering.errors import CannotLower
from lowering.ir import targets
from lowering.ir.leaves import leaves_of


class Level(NamedTuple):
    size: Any
    randomness: str


class Batch(NamedTuple):
    """A value inside `torch.vmap`, as the tensor that holds all its entries."""

    whole: Any
    dims: tuple[int | None, ...]  # the axis that each vmap takes from what the ones around it leave, or None


class Batching:
    """The open `vmap`s of one interpreter. A file counts them from 1; PyTorch's own levels may start higher."""

    def __init__(self) -> None:
        self.levels: list[int] = []

    def function(self, op: str) -> Callable[..., Any]:
        """What stands in for one of `targets.VMAP`."""
        functions: list[Callable[..., Any]] = [self._open, self._close, self._wrap, self._unwrap, _load_rules]
        return functions[targets.VMAP.index(op)]

    @contextlib.contextmanager
    def balanced(self) -> Iterator[None]:
        """However a graph ends, it leaves no `vmap` open in this thread."""
        depth = len(self.levels)
        try:
            yield
            if len(self.levels) != depth:
                raise CannotLower("a graph ends inside torch.vmap")
        finally:
            while len(self.levels) > depth:
                self._close()

    @contextlib.contextmanager
    def inside(self, levels: Sequence[Level]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for level in levels:
                self._open(*level)
                stack.callback(self._close)
            yield

    def _open(self, batch_size: int, randomness: str) -> int:
        self.levels.append(_functorch._vmap_increment_nesting(batch_size, randomness))
        return len(self.levels)

    def _close(self) -> int:
        level = len(self.levels)
        self._actual(level)
        _functorch._vmap_decrement_nesting()
        self.levels.pop()
        return level

    def _wrap(self, tensor: torch.Tensor, dim: int, level: int) -> torch.Tensor:
        return _functorch._add_batch_dim(tensor, range(tensor.dim())[dim], self._actual(level))

    def _unwrap(self, tensor: torch.Tensor, level: int, batch_size: int, dim: int) -> torch.Tensor:
        return _functorch._remove_batch_dim(tensor, self._actual(level), batch_size, range(tensor.dim() + 1)[dim])

    def _actual(self, level: int) -> int:
        if not self.levels or level != len(self.levels):
            raise ValueError(f"level {level} is not that of the innermost torch.vmap")
        return self.levels[-1]


def call_batched(levels: Sequence[Level], op: str, args: Any, kwargs: dict[str, Any]) -> list[Batch]:
    """A rule for a `Tracer`: one call inside these `vmap`s, from whole batches to whole batches."""
    batching = Batching()

    def wrap(arg: Any) -> Any:
        if type(arg) is not Batch:
            return [wrap(item) for item in arg] if isinstance(arg, tuple | list) else arg
        tensor = arg.whole
        for level, dim in zip(batching.levels, arg.dims, strict=False):
            tensor = tensor if dim is None else _functorch._add_batch_dim(tensor, dim, level)
        return tensor

    def unwrap(result: Any) -> Batch:
        dims: list[int | None] = []
        for level in reversed(batching.levels if isinstance(result, torch.Tensor) else []):
            result, dim = _functorch._unwrap_batched(result, level)
            dims.insert(0, dim)
        return Batch(result, tuple(dims))

    function = batching.function(op) if op in targets.VMAP else operators.resolve(op)
    if torch.Tag.inplace_view in getattr(function, "tags", ()) and op != "aten.detach_.default":
        raise CannotLower("it changes the shape of a batch in place")
    _load_rules()
    with batching.inside(levels), trusted(), _quiet_fallback():
        results = function(*wrap(args), **{name: wrap(arg) for name, arg in kwargs.items()})
        return [unwrap(result) for result in leaves_of(results) if result is not None]


@contextlib.contextmanager
def _quiet_fallback() -> Iterator[None]:
    """An op with no batching rule runs once for each entry, and PyTorch prints that this is slow."""
    _functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


def is_batched(item: Any) -> bool:
    """Whether it stands for each entry of a batch, and so cannot be looked at."""
    return isinstance(item, torch.Tensor) and _functorch.is_batchedtensor(item)


def _load_rules() -> None:
    from torch._functorch.predispatch import lazy_load_decompositions

    lazy_load_decompositions()
