"""The collectives of a rank's program, as stand-ins for the interpreter. A group's name only selects a mesh axis."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowering.analysis.sharding.mesh import Mesh
from lowering.errors import BadInput


class Collectives(ABC):
    """Tensors are split and joined along their first dim, into as many equal pieces as the axis has ranks."""

    def __init__(self, mesh: Mesh, rank: int) -> None:
        self.mesh, self.rank = mesh, rank
        self._axes = {mesh.group_name(axis): axis for axis, size in enumerate(mesh.sizes) if size > 1}

    def overrides(self) -> dict[str, Callable[..., Any]]:
        def on(name: str, reduce_op: str = "sum", src: int = 0) -> int:
            if name not in self._axes or reduce_op != "sum" or not 0 <= src < self.mesh.sizes[self._axes[name]]:
                raise BadInput(f"a collective on the group {name!r} is not one that partition writes for {self.mesh}")
            return self._axes[name]

        functions: dict[str, Callable[..., Any]] = {
            "all_reduce": lambda x, op, name: self.all_reduce(x, on(name, op)),
            "all_gather_into_tensor": lambda x, size, name: self.all_gather(x, on(name)),
            "reduce_scatter_tensor": lambda x, op, size, name: self.reduce_scatter(x, on(name, op)),
            "all_to_all_single": lambda x, received, sent, name: self.all_to_all(x, on(name)),
            "broadcast": lambda x, src, name: self.broadcast(x, on(name, src=src), src),
            "wait_tensor": lambda x: x,
        }
        return {f"_c10d_functional.{name}.default": function for name, function in functions.items()}

    @abstractmethod
    def all_reduce(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def all_gather(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def all_to_all(self, x: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def broadcast(self, x: Tensor, axis: int, source: int) -> Tensor:
        """`source` counts along the axis."""


def backend_for(device: torch.device) -> str:
    """The back ends for a device and for the CPU. Left to itself, PyTorch starts only that of the accelerator."""
    try:
        backends = {"cpu": "gloo", device.type: dist.get_default_backend_for_device(device)}
    except ValueError as error:
        hint = "call torch.distributed.init_process_group with a back end for it first"
        raise BadInput(f"PyTorch knows no back end for the device {device}", hint=hint) from error
    return ",".join(f"{kind}:{backend}" for kind, backend in backends.items())


class ProcessGroups(Collectives):
    """Through `torch.distributed`, on the default group's back end if that serves the device."""

    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        super().__init__(mesh, rank)
        is_served = not self._axes or f"{device.type}:" in dist.get_backend_config()
        backend = None if is_served else backend_for(device)
        self._groups: dict[int, Any] = {}
        for axis in self._axes.values():
            if mesh.sizes[axis] == mesh.ranks and is_served:
                self._groups[axis] = None
            else:  # every rank must make every group, in the same order
                rows = [mesh.peers(number, axis) for number in range(mesh.ranks) if mesh.coordinates(number)[axis] == 0]
                self._groups[axis] = dist.new_subgroups_by_enumeration(rows, backend=backend)[0]

    def all_reduce(self, x: Tensor, axis: int) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=self._groups[axis])
        return result

    def all_gather(self, x: Tensor, axis: int) -> Tensor:
        result = x.new_empty(len(x) * self.mesh.sizes[axis], *x.shape[1:])
        dist.all_gather(list(result.tensor_split(self.mesh.sizes[axis])), x, group=self._groups[axis])
        return result

    def reduce_scatter(self, x: Tensor, axis: int) -> Tensor:
        pieces = list(x.tensor_split(self.mesh.sizes[axis]))
        result = torch.empty_like(pieces[0])
        dist.reduce_scatter(result, pieces, group=self._groups[axis])
        return result

    def all_to_all(self, x: Tensor, axis: int) -> Tensor:
        result = torch.empty_like(x)
        dist.all_to_all_single(result, x, group=self._groups[axis])
        return result

    def broadcast(self, x: Tensor, axis: int, source: int) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.broadcast(result, self.mesh.peers(self.rank, axis)[source], group=self._groups[axis])
        return result

    def finish(self) -> None:
        """After some calls: complete what they have left pending."""


class StageGroups(ProcessGroups):
    """For a pipeline. A stage sends to those that read a value, and goes on to its next call without waiting.

    `sends` describes the program's broadcasts along `axis`, in order. Outputs are filled in by `finish`.
    """

    def __init__(self, mesh: Mesh, rank: int, device: torch.device, axis: int, sends: list[dict[str, Any]]) -> None:
        super().__init__(mesh, rank, device)
        self._axis, self._sends, self._count = axis, sends, 0
        self._sending: list[tuple[Any, Tensor]] = []
        self._outputs: list[tuple[Tensor, int]] = []

    def broadcast(self, x: Tensor, axis: int, source: int) -> Tensor:
        if axis != self._axis:
            return super().broadcast(x, axis, source)
        readers, tag = self._sends[self._count % len(self._sends)].get("to"), self._count
        peers, group, self._count = self.mesh.peers(self.rank, axis), self._groups[axis], self._count + 1
        x = x.clone() if peers[source] == self.rank else x  # it may be a view of state that the next call writes
        if readers is None:
            self._outputs.append((x, peers[source]))
        elif peers[source] == self.rank:
            self._sending += ((dist.isend(x, peers[reader], group, tag), x) for reader in readers)
        elif peers.index(self.rank) in readers:
            dist.recv(x, peers[source], group, tag)
        return x

    def finish(self) -> None:
        for work, _ in self._sending:
            work.wait()
        for output, source in self._outputs:
            dist.broadcast(output, source, group=self._groups[self._axis])
        self._sending, self._outputs, self._count = [], [], 0
