"""Refuse a tensor that this machine cannot hold, before the kernel kills the process for it."""

from __future__ import annotations

import contextlib
import os
from functools import cache
from pathlib import Path

from lowering.errors import CannotLower
from lowering.support.sections import size_text

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def _total() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total


def check_fits(size: int, name: str) -> None:
    """Verification holds each tensor at least twice."""
    if 2 * size > _total():
        raise CannotLower(
            f"cannot verify on this machine: {name} needs {size_text(size)}, of {size_text(_total())} of memory",
            hint="if its shape is dynamic, give smaller inputs with --inputs FILE.safetensors",
        )
