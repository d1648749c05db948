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
            if name not in self._axes or reduce_op != "sum" or src != 0:
                raise BadInput(f"a collective on the group {name!r} is not one that partition writes for {self.mesh}")
            return self._axes[name]

        functions: dict[str, Callable[..., Any]] = {
            "all_reduce": lambda x, op, name: self.all_reduce(x, on(name, op)),
            "all_gather_into_tensor": lambda x, size, name: self.all_gather(x, on(name)),
            "reduce_scatter_tensor": lambda x, op, size, name: self.reduce_scatter(x, on(name, op)),
            "all_to_all_single": lambda x, received, sent, name: self.all_to_all(x, on(name)),
            "broadcast": lambda x, src, name: self.broadcast(x, on(name, src=src)),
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
    def broadcast(self, x: Tensor, axis: int) -> Tensor:
        """From the first rank along the axis."""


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

    def broadcast(self, x: Tensor, axis: int) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.broadcast(result, self.mesh.peers(self.rank, axis)[0], group=self._groups[axis])
        return result
