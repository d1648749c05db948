"""What an input's name says about it."""

from __future__ import annotations

import re
from typing import NamedTuple

from lowering.ir import signature
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import FLOATING, DType

IMAGE, VIDEO = "image", "video"
INDICES = (DType.int32, DType.int64)

_NAMES = frozenset(
    """
    cu_seqlens max_seqlen frame_lengths position_ids merge_sizes window_index cu_window_seqlens max_window_seqlen
    interp_indices interp_weights bilinear_indices bilinear_weights frame_index temporal_merge_index
    pixel_shuffle_index
    """.split()
)
_OF_TEXT_TOO = ("cu_seqlens", "max_seqlen", "position_ids")
_PREFIX = re.compile(r"^(image|video|vision|visual)_")
_GRID = re.compile(r"(thws?|grid_hws?|target_sizes)$")
_PIXELS = re.compile(r"pixel|patches|^(hidden_states|images?|videos?|x)$")
_TEXT = re.compile(r"input_ids|inputs_embeds|token|text|prompt|label|cache|past_|^ids$")
_RUN_TIME = re.compile(r"mask|timestep|class|target_ids|second_per_grid")
_INDEX = re.compile(
    r"ind(ex|ices)|idx|seq_?len|(^|_)(cu|lens|lengths|sizes|shapes?|offsets|perm|pos|positions?|coords)($|_)"
)
_TABLE = re.compile(r"rotary|rope|(^|_)(cos|sin|freqs)($|_)|pos(ition)?_emb|(interp|bilinear|bicubic).*weight")


class Label(NamedTuple):
    path: tuple[str | int, ...]
    key: str  # the innermost name of the path, in lower case
    role: str  # the grid tensor that has this name, with its positions in a tuple: "temporal_merge_index.1"

    @property
    def modality(self) -> str:
        return VIDEO if any(VIDEO in str(key).lower() for key in self.path) else IMAGE

    @property
    def is_of_vision(self) -> bool:
        """Whether it cannot be a language model's own input."""
        if any(_PREFIX.match(f"{key}_".lower()) for key in self.path):
            return True
        return bool(self.role) and self.role not in _OF_TEXT_TOO


def labels(program: Program) -> dict[Value, Label]:
    found = {}
    for value, path in zip(program.user_inputs, signature.input_paths(program), strict=True):
        last = max(at for at, key in enumerate(path) if isinstance(key, str))
        key = path[last].lower()
        name = _PREFIX.sub("", key)
        found[value] = Label(path, key, ".".join(map(str, (name, *path[last + 1 :]))) if name in _NAMES else "")
    return found


def is_grid(label: Label) -> bool:
    return bool(_GRID.search(label.key))


def holds_pixels(value: Value) -> bool:
    return value.is_tensor and value.tensor.rank > 1 and value.tensor.dtype in (*FLOATING, DType.uint8)


def names_pixels(label: Label) -> bool:
    return bool(_PIXELS.search(label.key)) and not label.role


def names_text(label: Label) -> bool:
    return bool(_TEXT.search(label.key)) and not label.role


def names_data(label: Label) -> bool:
    """Whether the name is that of something that the caller chooses anew for each call."""
    return names_text(label) or bool(_RUN_TIME.search(label.key))


def names_index(label: Label) -> bool:
    return bool(_INDEX.search(label.key))


def names_table(label: Label) -> bool:
    return bool(_TABLE.search(label.key))
