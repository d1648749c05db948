"""Say what a file is when it is not a .pt2 file that can be read, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Collection

HEAD_BYTES = 512
_EXPORT = "export the model with torch.export.export and torch.export.save"
_UPGRADE = (
    "whose weights are pickled; if you trust it, upgrade it with PyTorch 2.9 or later: "
    'torch.export.save(torch.export.load("old.pt2"), "new.pt2")'
)
FLAT_PROGRAM = "serialized_exported_program.json"
FLAT_LAYOUT = f"it has the layout of PyTorch 2.7 or earlier, {_UPGRADE}"
EXIR_LAYOUT = (
    "it was written by executorch.exir.save, whose weights are pickled; if you trust it, convert it: "
    'lowering.save(executorch.exir.load("old.pt2"), "new.pt2")'
)
PICKLED_LAYOUT = f"it has the layout of PyTorch 2.8, {_UPGRADE}"
_BY_HEAD = {
    rb"\Z": "the file is empty",
    rb"PK\x03\x04": "the file is truncated or damaged: its zip directory cannot be read",
    rb"(\xef\xbb\xbf)?version https://git-lfs": "it is a git-LFS pointer, not the file itself: run `git lfs pull`",
    rb".{4}\0{4}\{": f"it is a safetensors file, which holds weights and no program: {_EXPORT}",
    rb"\x80[\x02-\x05]": f"it is a pickle or an old torch.save checkpoint: {_EXPORT}",
    rb".{4}ET[0-9]{2}": "it is an ExecuTorch .pte file: use the .pt2 file that it was made from",
    rb"GGUF": f"it is a GGUF file: {_EXPORT}",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": f"it is an ONNX model: {_EXPORT}",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh|.{257}ustar": "it is a compressed or tar file: unpack it first",
    rb"(?i)\s*<(!doctype|html|\?xml)": "it is a web page, which a download has saved in place of the file",
}
_BY_MEMBER = {
    rf"(.*/)?{FLAT_PROGRAM}": FLAT_LAYOUT,
    r"(.*/)?data/aotinductor/.*": "it is an AOTInductor package, which holds compiled code and no exported program",
    r"[^/]+/constants\.pkl": f"it is a TorchScript archive: {_EXPORT}",
    r"[^/]+/data\.pkl": f"it is a torch.save checkpoint: {_EXPORT}",
    r".*\.pt2": "it is a zip with a .pt2 file inside: unpack it first",
    r"(.*/)?models/[^/]+\.json": "member archive_format is missing",
}


def of_head(head: bytes) -> str:
    """For a file that is not a whole zip."""
    causes = (cause for pattern, cause in _BY_HEAD.items() if re.match(pattern, head, re.DOTALL))
    return next(causes, "not a .pt2 file: it is not a zip archive")


def of_members(names: Collection[str]) -> str:
    """For a zip with no exported program."""
    causes = (cause for pattern, cause in _BY_MEMBER.items() if any(map(re.compile(pattern).fullmatch, names)))
    return next(causes, "not a .pt2 file: it is a zip that holds no exported program")
