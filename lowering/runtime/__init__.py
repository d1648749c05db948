"""Run a folder that `partition` or `offload` wrote. Only `load` is public.

Each kind of folder has a module here with `load(folder, manifest, **options)`, which returns the callable, and
`interpret`, which runs it all in this process for `verify`, after any calls on `earlier` inputs.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from lowering.ir.bundle import read_manifest

__all__ = ["load"]


def load(folder: str | os.PathLike[str], **options: Any) -> Callable[..., Any]:
    """Return a callable that takes the original program's inputs and returns its outputs."""
    manifest = read_manifest(Path(folder))
    module = import_module(f"lowering.runtime.{manifest['kind']}")
    runner: Callable[..., Any] = module.load(Path(folder), manifest, **options)
    return runner
