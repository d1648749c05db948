"""The device on which a folder of programs is to run."""

from __future__ import annotations

from typing import Any

import torch

from lowering.errors import BadInput, first_line


def usable(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = first_line(error)
        raise BadInput(f"the device {device} cannot be used: {cause}") from error
