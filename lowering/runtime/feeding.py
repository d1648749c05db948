"""Feed the weights of stages to an accelerator: from pinned memory, on a side stream, a stage ahead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch

from lowering.archive.blobs import Blob

_ALIGNMENT = 512  # bytes, as the device's own allocator gives


class Link:
    """The copies to a device, which run beside its kernels. A mark is a point in either queue."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._side = self._module.Stream(device)

    def pin(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def allocate(self, size: int) -> torch.Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        memory.record_stream(self._side)  # a copy may be under way when it is freed
        return memory

    def mark_kernels(self) -> Any:
        return self._module.current_stream(self._device).record_event()

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Any) -> Any:
        self._side.wait_event(after)
        with self._module.stream(self._side):
            target.copy_(source, non_blocking=True)
        return self._side.record_event()

    def hold_kernels(self, until: Any) -> None:
        self._module.current_stream(self._device).wait_event(until)

    def wait(self, until: Any) -> None:
        until.synchronize()


class Feeder:
    """One block of device memory holds two stages, which lie at its two ends in turn.

    Stages stay in pinned memory while `budget` lasts. The others pass through two pinned buffers.
    """

    def __init__(self, link: Link, blobs_of: Callable[[int], Sequence[Blob]], count: int, budget: int) -> None:
        self._link, self._blobs_of = link, blobs_of
        self._sizes = sizes = [_find_offsets(blobs_of(at))[-1] for at in range(count)]
        self._memory = link.allocate(max(size + sizes[at - 1] for at, size in enumerate(sizes)))
        self._pinned: dict[int, torch.Tensor] = {}
        room = budget if sum(sizes) <= budget else budget - 2 * max(sizes)
        kept = [at for at, total in enumerate(accumulate(sizes)) if total <= room]
        for at, part in zip(kept, link.pin(sum(sizes[: len(kept)])).split(sizes[: len(kept)] or [0]), strict=False):
            self._pinned[at] = self._fill(part, at)
        self._buffers = [link.pin(max(sizes[len(kept) :], default=0)) for _ in range(2)]
        self._copies: list[Any] = [None, None]  # the last to each end
        self._end = 0
        self._sender = ThreadPoolExecutor(1, "offload")
        self._coming: tuple[int, Future[tuple[int, Any]]] | None = None

    def take(self, at: int) -> list[torch.Tensor]:
        """The bytes of each blob of a stage, which last until the next is taken. After the last, the first is sent."""
        if self._coming is None or self._coming[0] != at:
            self._coming = self._order(at)
        sent, self._coming = self._coming[1], None
        start, copied = sent.result()
        self._coming = self._order((at + 1) % len(self._sizes))
        self._link.hold_kernels(copied)
        # Each blob is a storage of its own, since an op may read one by strides from its start.
        storage, blobs = self._memory.untyped_storage(), self._blobs_of(at)
        spans = zip(_find_offsets(blobs), blobs, strict=False)
        return [self._memory.new_empty(0).set_(storage[start + to : start + to + blob.size]) for to, blob in spans]

    def rescue(self, item: Any) -> Any:
        """A result that is a view of a weight must outlast its stage."""
        if not isinstance(item, torch.Tensor) or item.device != self._memory.device:
            return item
        storage = item.untyped_storage()
        if not 0 <= storage.data_ptr() - self._memory.data_ptr() < len(self._memory):
            return item
        return item.new_empty(0).set_(storage.clone(), item.storage_offset(), item.shape, item.stride())

    def _order(self, at: int) -> tuple[int, Future[tuple[int, Any]]]:
        self._end = 1 - self._end
        return at, self._sender.submit(self._send, at, self._end, self._link.mark_kernels())

    @torch.inference_mode()
    def _send(self, at: int, end: int, after: Any) -> tuple[int, Any]:
        size, source = self._sizes[at], self._pinned.get(at)
        if source is None:
            if self._copies[end] is not None:
                self._link.wait(self._copies[end])
            source = self._fill(self._buffers[end][:size], at)
        start = end * (len(self._memory) - size)
        self._copies[end] = self._link.copy(self._memory[start : start + size], source, after)
        return start, self._copies[end]

    def _fill(self, memory: torch.Tensor, at: int) -> torch.Tensor:
        blobs = self._blobs_of(at)
        for start, blob in zip(_find_offsets(blobs), blobs, strict=False):
            memory[start : start + blob.size] = torch.frombuffer(blob.map(), dtype=torch.uint8)
        return memory


def _find_offsets(blobs: Sequence[Blob]) -> list[int]:
    """Where each starts, and where the last ends."""
    return list(accumulate((-(-blob.size // _ALIGNMENT) * _ALIGNMENT for blob in blobs), initial=0))
