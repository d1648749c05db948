"""The device on which a folder of programs is to run."""

from __future__ import annotations

import os
from typing import Any

import torch

from lowering.errors import BadInput, first_line


def usable(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise BadInput(f"the device {device} cannot be used: {first_line(error)}") from error


def move_to(device: torch.device, item: Any) -> Any:
    return item.to(device) if isinstance(item, torch.Tensor) else item


def copy_back(given: torch.Tensor, moved: torch.Tensor) -> None:
    """Let the caller see what a program wrote to its input on another device."""
    if moved is not given and not moved.is_meta:
        given.copy_(moved)


def claim_device(device: Any, rank: int) -> torch.device:
    """Return a rank's device. An accelerator becomes the process's current one, as its collectives require.

    One with no number is that which the process has chosen, or else that of the rank's place on its machine.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return usable(device)
    count = torch.accelerator.device_count()
    if str(device) == accelerator.type and count > 1:
        index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", rank)) % count
        device = torch.device(accelerator.type, index)
    found = usable(device)
    if found.type == accelerator.type and count > 1:
        torch.accelerator.set_device_index(found.index)
    return found
