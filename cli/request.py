"""The arguments of `lower-model run`, and what is wrong with them at first sight."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

from lowering.errors import BadInput, suggestion
from lowering.passes import registry
from lowering.targets.backends import formats
from lowering.targets.backends.formats import Backend

JSON, MARKDOWN = (".json",), (".md", ".markdown")


class Request(NamedTuple):
    """The arguments of the command."""

    sources: list[Path]
    output: str | None  # as typed, since a Path forgets a closing slash
    out_dir: Path | None
    passes: list[str] | None
    target: str | None
    format: str | None
    encodings: Path | None
    recipes: list[Path] | None
    verify: bool | None
    inputs: Path | None
    atol: float | None
    rtol: float | None
    require: list[str] | None
    dry_run: bool
    dump_after: list[str] | None
    as_json: bool
    reports: list[Path] | None
    diff: bool
    quiet: bool
    depfile: Path | None
    workers: int
    keep_going: bool
    imports: list[str] | None

    @property
    def is_batch(self) -> bool:
        """It does not depend on how many files a folder holds, since scripts read the JSON."""
        return not self.output and (self.out_dir is not None or self.has_many_sources)

    @property
    def has_many_sources(self) -> bool:
        return len(self.sources) > 1 or os.path.isdir(self.sources[0])


def choose_format(request: Request) -> Backend | None:
    """The back end whose own files are to be written; None for .pt2."""
    named = formats.of_suffix(Path(request.output).suffix) if request.output else None
    if request.format is None:
        return named
    word = request.format.lower().removeprefix(".")
    if word not in formats.FORMATS:
        suffix = formats.BACKENDS[word].suffix if word in formats.BACKENDS else ""
        hint = f"did you mean {suffix[1:]}?" if suffix else suggestion(word, formats.FORMATS)
        raise BadInput(f"--format takes {', '.join(formats.FORMATS)}, not {request.format!r}", hint=hint)
    asked = formats.of_suffix(f".{word}")
    if request.output and asked != named:
        raise BadInput(f"--format {word} does not fit the name {request.output}", hint="with -o, the name is enough")
    return asked


def check_usage(request: Request) -> None:
    if request.output and request.out_dir:
        raise BadInput("-o and --out-dir exclude each other")
    if not (request.output or request.out_dir or request.dry_run):
        is_like_cp = len(request.sources) == 2 and not os.path.exists(request.sources[1])
        hint = f"did you mean -o {request.sources[1]}?" if is_like_cp else "give -o OUT.pt2, --out-dir DIR or --dry-run"
        raise BadInput("there is no place for the output", hint=hint)
    for stray in request.sources[1:] if request.passes else ():
        if not os.path.exists(stray) and (
            str(stray) in registry.names() or ("=" in str(stray) and not request.out_dir)
        ):
            hint = "options follow a colon: -p NAME:key=value" if "=" in str(stray) else "give each pass its own -p"
            raise BadInput(f"{stray} was taken for an input, and there is no such file", hint=hint)
    if request.output and request.has_many_sources:
        raise BadInput("-o takes one input file", hint="for several, or a folder, use --out-dir DIR")
    if request.output == "-":
        raise BadInput("a .pt2 file cannot be written to the standard output")
    if request.output and request.output.lower().endswith(".safetensors"):
        hint = "`lower-model weights` writes a program's weights"
        raise BadInput(f"{request.output} is named like another format, which run does not write", hint=hint)
    if request.encodings and not (request.output or "").lower().endswith(".onnx"):
        raise BadInput("--encodings goes with one ONNX model", hint="give -p qdq:mode=fold -o MODEL.onnx")
    if len(request.recipes or ()) > 1:
        raise BadInput("--recipe is given twice")
    if request.dry_run and request.dump_after:
        raise BadInput("--dry-run writes no program, so it excludes --dump-after")
    if request.workers < 0:
        raise BadInput(f"-j takes a number of workers, not {request.workers}")
    for path in request.reports or ():
        if path.suffix.lower() not in (*JSON, *MARKDOWN):
            raise BadInput(f"--report takes a .json or .md file, not {path}")
    for name, tolerance in (("--atol", request.atol), ("--rtol", request.rtol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise BadInput(f"{name} takes a number that is not negative, not {tolerance}")
