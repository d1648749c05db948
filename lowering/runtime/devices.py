"""The device on which a folder of programs is to run."""

from __future__ import annotations

from typing import Any

import torch

from lowering.errors import BadInput


def usable(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"the device {device} cannot be used: {cause}") from error
