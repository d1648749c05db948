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
    """Where the ranks of a group come at each collective. Only the one that has the `turn` runs."""

    def __init__(self, ranks: int) -> None:
        self.turn, self.is_over = threading.Condition(), False
        self._active = ranks
        self._rooms: dict[tuple[int, ...], dict[int, Any]] = {}
        self._handed: dict[int, list[Any]] = {}

    def exchange(self, rank: int, peers: tuple[int, ...], item: Any) -> list[Any] | None:
        """Give up the turn until every peer has brought its item. None if that will never be."""
        room, stream = self._rooms.setdefault(peers, {}), torch.get_rng_state()
        room[rank] = item
        if len(room) == len(peers):
            self._handed |= dict.fromkeys(self._rooms.pop(peers), [room[peer] for peer in peers])
            self.turn.notify_all()
        while rank not in self._handed and not self.is_over and sum(map(len, self._rooms.values())) < self._active:
            self.turn.wait()
        torch.set_rng_state(stream)
        return None if self.is_over else self._handed.pop(rank, None)

    def leave(self) -> None:
        self._active -= 1
        self.turn.notify_all()


class _Simulated(Collectives):
    def __init__(self, mesh: Mesh, rank: int, meeting: _Meeting) -> None:
        super().__init__(mesh, rank)
        self._meeting = meeting

    def _of_peers(self, op: str, x: Tensor, axis: int) -> list[Tensor]:
        call = op, x.shape, x.dtype
        peers = self._meeting.exchange(self.rank, tuple(self.mesh.peers(self.rank, axis)), (call, x.clone()))
        if peers is None or any(theirs != call for theirs, _ in peers):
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

    def broadcast(self, x: Tensor, axis: int, source: int) -> Tensor:
        return self._of_peers(f"broadcast from {source}", x, axis)[source].clone()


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
            except Exception as error:
                errors.append(error)
                meeting.is_over = True
            meeting.leave()

    threads = [threading.Thread(target=run_rank, args=(rank,), daemon=True) for rank in range(mesh.ranks)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        meeting.is_over = True  # if the caller is interrupted, the ranks stop at their next collective
    if errors:
        raise errors[0]
    return [outcomes[rank] for rank in range(mesh.ranks)]
