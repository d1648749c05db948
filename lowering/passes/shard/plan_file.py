"""Read a plan: patterns, each with a placement or one of Hugging Face's styles."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lowering.analysis.sharding.mesh import Mesh
from lowering.errors import BadInput, TooNew, suggestion
from lowering.support import userfiles

VERSION = 1
_SECTIONS = ("plan", "placements", "modules", "weights", "inputs")  # tables that only tidy a file
_EDGE = re.compile(r"\s*:\s*(input|output)(\d{0,4})$", re.IGNORECASE | re.ASCII)
_IN_CONFIGS = ("base_model_tp_plan", "_tp_plan", "tp_plan")


class Style(NamedTuple):
    splits: Literal["columns", "rows", "experts", "nothing"] | None  # None leaves the module to propagation
    gathers: bool = False
    groups: int = 1


def _styles(names: str, style: Style) -> dict[str, Style]:
    return dict.fromkeys(names.split(), style)


STYLES = {
    **_styles("colwise local_colwise unit_colwise", Style("columns")),
    **_styles("colwise_gather_output colwise_rep embedding_colwise", Style("columns", gathers=True)),
    **_styles("rowwise local_rowwise unit_rowwise rowwise_split_input rowwise_rep embedding_rowwise", Style("rows")),
    **_styles("packed_colwise local_packed_colwise", Style("columns", groups=2)),
    **_styles("packed_rowwise local_packed_rowwise", Style("rows", groups=2)),
    **_styles("grouped_gemm", Style("experts")),
    **_styles("replicate replicated replicated_with_grad_allreduce mla_kv_a_proj", Style("nothing")),
    # These tell Hugging Face where to communicate, which completion works out.
    **_styles("all_reduce gather local local_params sequence_parallel", Style(None)),
    **_styles("ep_dispatch_experts ep_router moe_identity_expert moe_tp_experts", Style(None)),
}


class Entry(NamedTuple):
    file: Path
    pattern: str
    raw: Any
    setting: Style | list[Any]

    @property
    def path(self) -> str:
        return _EDGE.sub("", self.pattern)

    @property
    def edge(self) -> tuple[str, int] | None:
        """For a pattern that ends in `:input` or `:output`: that word, and the position that follows it."""
        found = _EDGE.search(self.pattern)
        return (found[1].lower(), int(found[2] or 0)) if found else None

    def __str__(self) -> str:
        return " = ".join(json.dumps(side, ensure_ascii=False, default=str) for side in (self.pattern, self.raw))

    def error(self, message: str, hint: str = "") -> BadInput:
        return BadInput(f"{userfiles.locate(self.file, self.pattern)}: {self}: {message}", hint=hint)


class Plan(NamedTuple):
    mesh: Mesh | None
    entries: list[Entry]


def read(path: Path) -> Plan:
    table = userfiles.read_table(path)
    if configured := [table[key] for key in _IN_CONFIGS if isinstance(table.get(key), dict)]:
        table = {key: raw for part in configured for key, raw in part.items()} | _settings(table)
    settings = _settings(table)
    version = settings.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise BadInput(f"{userfiles.locate(path, 'version')}: version must be {VERSION}, not {version!r}")
    if version > VERSION:
        raise TooNew(f"{path} is a plan of version {version}, for a newer lower-model")
    rest = {key: raw for key, raw in table.items() if _word(key) not in settings}
    entries = [_entry(path, pattern, raw) for pattern, raw in _flattened(rest, "")]
    if not entries:
        raise BadInput(f"{path}: the plan has no entry", hint='write a line such as "layers.*.mlp.up_proj" = "colwise"')
    return Plan(_mesh(path, settings["mesh"]) if "mesh" in settings else None, entries)


def _word(text: str) -> str:
    return re.sub(r"[-\s]+", "_", text.strip().lower())


def _settings(table: Mapping[str, Any]) -> dict[str, Any]:
    return {_word(key): raw for key, raw in table.items() if _word(key) in ("version", "mesh")}


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as tables within tables."""
    for key, raw in table.items():
        if not isinstance(raw, dict):
            yield prefix + key.strip(), raw
        else:
            yield from _flattened(raw, "" if not prefix and _word(key) in _SECTIONS else f"{prefix}{key.strip()}.")


def _entry(path: Path, pattern: str, raw: Any) -> Entry:
    entry = Entry(path, pattern, raw, [])
    if isinstance(raw, list):
        return entry._replace(setting=raw)
    if entry.edge:
        raise entry.error("an input or output takes a list with an entry for each dim", 'as in ["", "tp", ""]')
    if not isinstance(raw, str):
        raise entry.error("expected a style, or a list with an entry for each dim", 'as in "colwise" or ["tp", ""]')
    if _word(raw) not in STYLES:
        hint = suggestion(_word(raw), STYLES) or 'use colwise, rowwise or replicate, or a list such as ["tp", ""]'
        raise entry.error("there is no such style", hint)
    return entry._replace(setting=STYLES[_word(raw)])


def _mesh(path: Path, raw: Any) -> Mesh:
    try:
        if isinstance(raw, dict):
            return Mesh.of((name.strip(), size) for name, size in raw.items())
        return Mesh.parse(map(str, raw) if isinstance(raw, list) else str(raw).split("+"))
    except BadInput as error:
        raise BadInput(f"{userfiles.locate(path, 'mesh')}: {error.message}", hint=error.hint) from error
