"""What `lower-model run` does with its arguments: plan the jobs, run them, and tell how they went."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lowering import depfile, planning, plugins, recipe, requirements
from lowering.archive.staging import write_text
from lowering.errors import BadInput
from lowering.job import Job, attempt
from lowering.passes import registry
from lowering.report import Outcome, batch_json, highest_status

from . import process
from .views import report as view
from .views.progress import Progress
from .views.terminal import json_text, print_error, print_json, print_sections, print_warning

_JSON, _MARKDOWN = (".json",), (".md", ".markdown")
_OTHER_FORMATS = (".onnx", ".pte", ".safetensors", ".tflite")


class Request(NamedTuple):
    """The arguments of the command."""

    sources: list[Path]
    output: str | None  # as typed, since a Path forgets a closing slash
    out_dir: Path | None
    passes: list[str] | None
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


def carry_out(request: Request) -> int:
    start = time.perf_counter()
    _check_usage(request)
    # The standard output is for the report, whatever a plug-in or a model prints.
    with contextlib.redirect_stdout(sys.stderr):
        reads = [*plugins.import_modules(request.imports), *(request.recipes or ())]
        jobs = _plan(request, reads)
        needs = {it.destination: [it.source, *reads, *planning.settings_files(it)] for it in jobs if it.destination}
        if request.depfile:
            depfile.text(needs)  # a name that make cannot spell is an error before any work
        outcomes = _run_batch(request, jobs) if request.is_batch else [_run_one(request, jobs[0])]
    # The rules of inputs that failed stay in, since their earlier outputs do.
    if request.depfile and any(it.report and it.report.written for it in outcomes):
        write_text(request.depfile, depfile.text(needs))
    _tell(request, outcomes, time.perf_counter() - start)
    return highest_status(outcomes)


def _check_usage(request: Request) -> None:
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
    if request.output and request.output.lower().endswith(_OTHER_FORMATS):
        hint = "lower to a .pt2 file, and give that to the back end's exporter or to `lower-model weights`"
        raise BadInput(f"{request.output} is named like another format, and run writes only .pt2 files", hint=hint)
    if len(request.recipes or ()) > 1:
        raise BadInput("--recipe is given twice")
    if request.dry_run and request.dump_after:
        raise BadInput("--dry-run writes no program, so it excludes --dump-after")
    if request.workers < 0:
        raise BadInput(f"-j takes a number of workers, not {request.workers}")
    for path in request.reports or ():
        if path.suffix.lower() not in (*_JSON, *_MARKDOWN):
            raise BadInput(f"--report takes a .json or .md file, not {path}")
    for name, tolerance in (("--atol", request.atol), ("--rtol", request.rtol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise BadInput(f"{name} takes a number that is not negative, not {tolerance}")


def _template(request: Request) -> Job:
    """The command line adds to the recipe's passes and requirements, and overrides the rest."""
    base = recipe.read(request.recipes[0]) if request.recipes else recipe.Recipe()
    settings = {name: value for name in ("inputs", "atol", "rtol") if (value := getattr(request, name)) is not None}
    if settings and request.verify is None and not base.verify:
        raise BadInput(f"--{next(iter(settings))} does nothing without --verify")
    passes = (*base.passes, *map(registry.parse, request.passes or ()))
    spelt = {step.name.lower(): step.name for step in passes}
    dumps = (name.strip() for text in request.dump_after or () for name in text.partition(":")[0].split(","))
    chosen = replace(
        base,
        passes=passes,
        verify=base.verify if request.verify is None else request.verify,
        require=requirements.parse([*base.require, *(request.require or ())]),
        **settings,
    )
    return Job(
        request.sources[0],
        Path(request.output) if request.output else None,
        dry_run=request.dry_run,
        diff=request.diff,
        dump_after=tuple(spelt.get(name.lower(), name) for name in dumps),
        **vars(chosen),
    )


def _plan(request: Request, reads: list[Path]) -> list[Job]:
    jobs = [_template(request)]
    if request.output and request.output.endswith(os.sep) and not jobs[0].writes_folder:
        raise BadInput(f"cannot write {request.output}: it names a folder", hint="--out-dir takes a folder")
    if request.is_batch:
        jobs = planning.into_folder(jobs[0], planning.expand(request.sources), request.out_dir)
    planning.check(jobs, reads, [*(request.reports or ()), *filter(None, [request.depfile])])
    return jobs


def _run_one(request: Request, job: Job) -> Outcome:
    with Progress(enabled=not request.quiet) as progress:
        return attempt(job, lambda stage: progress.show(f"{job.source.name}: {stage}"))


def _run_batch(request: Request, jobs: list[Job]) -> list[Outcome]:
    from lowering import batch

    def on_done(outcome: Outcome) -> None:
        progress.done += 1
        if outcome.failure:
            with progress.hidden():
                print_error(view.error_text(outcome), outcome.failure.traceback if process.debugging else "")

    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with Progress(len(jobs), enabled=not request.quiet) as progress:
        return batch.run(
            jobs,
            request.workers or cpus,
            keep_going=request.keep_going,
            on_stage=lambda job, stage: progress.show(f"{job.source.name}: {stage}"),
            on_done=on_done,
        )


def _tell(request: Request, outcomes: list[Outcome], seconds: float) -> None:
    """Files come first, since the reader of the standard output may go away."""
    first, is_batch, dry_run = outcomes[0], request.is_batch, request.dry_run

    def document() -> object:
        return batch_json(outcomes, seconds) if is_batch else first.to_json()

    def page() -> str:
        return view.batch_as_markdown(outcomes, seconds, dry_run=dry_run) if is_batch else view.as_markdown(first)

    for path in request.reports or ():
        write_text(path, json_text(document()) + "\n" if path.suffix.lower() in _JSON else page())
    if request.diff and not request.as_json:
        view.print_diffs(outcomes)
    if request.as_json:
        print_json(document())
    elif request.quiet:
        for warning in (text for outcome in outcomes for text in view.warnings_of(outcome)):
            print_warning(warning)
    elif is_batch:
        print_sections(view.batch_sections(outcomes, seconds, dry_run=dry_run))
    elif first.report:
        print_sections(view.sections(first.report))
    if first.failure and not is_batch:
        sys.stdout.flush()
        print_error(first.failure.text, first.failure.traceback if process.debugging else "")
