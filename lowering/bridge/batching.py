"""Run the calls by which an export opens and closes `torch.vmap`. They are no operators, and they hold state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _functorch

from lowering.errors import CannotLower
from lowering.ir import targets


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


def is_batched(item: Any) -> bool:
    """Whether it stands for each entry of a batch, and so cannot be looked at."""
    return isinstance(item, torch.Tensor) and _functorch.is_batchedtensor(item)


def _load_rules() -> None:
    from torch._functorch.predispatch import lazy_load_decompositions

    lazy_load_decompositions()
