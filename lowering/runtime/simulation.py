"""All ranks in one process. Each has a thread, but they take turns, and each has a random stream of its own."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.sharding.mesh import Mesh
from lowering.bridge.interpreter import Interpreter, RunError, RunResult
from lowering.ir.program import Program
from lowering.runtime.collectives import Collectives


class _Meeting:
    """Where all ranks come at each collective, and at their end."""

    def __init__(self, ranks: int) -> None:
        self.turn = threading.Lock()
        self._brought: list[Any] = [None] * ranks
        self._shared: list[Any] = []
        self.barrier = threading.Barrier(ranks, self._share)

    def _share(self) -> None:
        self._shared = list(self._brought)

    def exchange(self, rank: int, item: Any) -> list[Any]:
        """Give up the turn until every rank has brought its item."""
        self._brought[rank], stream = item, torch.get_rng_state()
        self.turn.release()
        try:
            self.barrier.wait()
        finally:
            self.turn.acquire()
        torch.set_rng_state(stream)
        return self._shared


class _Simulated(Collectives):
    def __init__(self, mesh: Mesh, rank: int, meeting: _Meeting) -> None:
        super().__init__(mesh, rank)
        self._meeting = meeting

    def _of_peers(self, op: str, x: Tensor, axis: int) -> list[Tensor]:
        items = self._meeting.exchange(self.rank, ((op, axis, x.shape, x.dtype), x.clone()))
        peers = [items[peer] for peer in self.mesh.peers(self.rank, axis)]
        if None in items or any(call != items[self.rank][0] for call, _ in peers):
            raise RunError(f"the ranks are out of step at an {op}")
        return [tensor for _, tensor in peers]

    def _own(self, x: Tensor, axis: int) -> Tensor:
        return x.tensor_split(self.mesh.sizes[axis])[self.mesh.coordinates(self.rank)[axis]]

    def all_reduce(self, x: Tensor, axis: int) -> Tensor:
        return reduce(torch.add, self._of_peers("all_reduce", x, axis)).contiguous()

    def all_gather(self, x: Tensor, axis: int) -> Tensor:
        return torch.cat(self._of_peers("all_gather", x, axis)).contiguous()

    def reduce_scatter(self, x: Tensor, axis: int) -> Tensor:
        return reduce(torch.add, (self._own(peer, axis) for peer in self._of_peers("reduce_scatter", x, axis)))

    def all_to_all(self, x: Tensor, axis: int) -> Tensor:
        return torch.cat([self._own(peer, axis) for peer in self._of_peers("all_to_all", x, axis)]).contiguous()

    def broadcast(self, x: Tensor, axis: int) -> Tensor:
        return self._of_peers("broadcast", x, axis)[0].clone()


def run(mesh: Mesh, programs: Sequence[Program], inputs: Sequence[Any]) -> list[RunResult]:
    """Every rank starts from the caller's random state, as ranks with one seed do."""
    meeting, stream = _Meeting(mesh.ranks), torch.get_rng_state()
    outcomes: dict[int, RunResult] = {}
    errors: list[Exception] = []

    def run_rank(rank: int) -> None:
        with meeting.turn:
            try:
                torch.set_rng_state(stream)
                copies = [item.clone() if isinstance(item, Tensor) else item for item in inputs]
                interpreter = Interpreter(_Simulated(mesh, rank, meeting).overrides())
                outcomes[rank] = interpreter.run(programs[rank], copies)
                meeting.exchange(rank, None)
            except Exception as error:
                errors.append(error)
                meeting.barrier.abort()

    threads = [threading.Thread(target=run_rank, args=(rank,), daemon=True) for rank in range(mesh.ranks)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        meeting.barrier.abort()  # if the caller is interrupted, the ranks stop at their next collective
    if errors:
        raise errors[0]
    return [outcomes[rank] for rank in range(mesh.ranks)]
