"""Named tensors in safetensors files."""

from __future__ import annotations

import os

import torch

from lowering.errors import BadInput


def read(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or 'it cannot be read'}") from error
    except SafetensorError as error:
        raise BadInput(f"{path}: not a safetensors file: {error}") from error
