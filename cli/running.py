"""What `lower-model run` does with its arguments: plan the jobs, run them, and tell how they went."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from lowering.archive.staging import write_text
from lowering.driver import depfile, planning, recipe, requirements
from lowering.driver.job import Job, attempt
from lowering.driver.outcomes import Outcome, batch_json, highest_status
from lowering.errors import BadInput
from lowering.passes import registry
from lowering.support import plugins
from lowering.targets import reading

from . import process
from .request import JSON, Request, check_usage, choose_format
from .views import report as view
from .views.progress import Progress
from .views.sections import print_sections
from .views.terminal import json_text, print_error, print_json, print_warning


def carry_out(request: Request) -> int:
    start = time.perf_counter()
    check_usage(request)
    # The standard output is for the report, whatever a plug-in or a model prints.
    with contextlib.redirect_stdout(sys.stderr):
        reads = [*plugins.import_modules(request.imports), *(request.recipes or ())]
        jobs = _plan(request, reads)
        needs = {
            job.destination: [job.source, *reads, *planning.settings_files(job)] for job in jobs if job.destination
        }
        if request.depfile:
            depfile.text(needs)  # a name that make cannot spell is an error before any work
        outcomes = _run_batch(request, jobs) if request.is_batch else [_run_one(request, jobs[0])]
    # The rules of inputs that failed stay in, since their earlier outputs do.
    if request.depfile and any(outcome.report and outcome.report.written for outcome in outcomes):
        write_text(request.depfile, depfile.text(needs))
    _write_reports(request, outcomes, time.perf_counter() - start)
    return highest_status(outcomes)


def _make_template(request: Request) -> Job:
    """The command line adds to the recipe's passes and requirements, and overrides the rest."""
    base = recipe.read(request.recipes[0]) if request.recipes else recipe.Recipe()
    settings = {name: value for name in ("inputs", "atol", "rtol") if (value := getattr(request, name)) is not None}
    if settings and request.verify is None and not base.verify:
        raise BadInput(f"--{next(iter(settings))} does nothing without --verify")
    passes = (*base.passes, *map(registry.parse, request.passes or ()))
    spelt = {step.name.lower(): step.name for step in passes}
    dumps = (name.strip() for text in request.dump_after or () for name in text.partition(":")[0].split(","))
    backend = choose_format(request)
    target = base.target if request.target is None else reading.find(request.target)
    chosen = replace(
        base,
        passes=passes,
        target=reading.find(backend.name) if backend and not target else target,
        verify=base.verify if request.verify is None else request.verify,
        require=requirements.parse([*base.require, *(request.require or ())]),
        **settings,
    )
    return Job(
        request.sources[0],
        Path(request.output) if request.output else None,
        format=backend,
        dry_run=request.dry_run,
        diff=request.diff,
        encodings=request.encodings,
        dump_after=tuple(spelt.get(name.lower(), name) for name in dumps),
        **vars(chosen),
    )


def _plan(request: Request, reads: list[Path]) -> list[Job]:
    jobs = [_make_template(request)]
    if request.output and request.output.endswith(os.sep) and not jobs[0].is_output_folder:
        raise BadInput(f"cannot write {request.output}: it names a folder", hint="--out-dir takes a folder")
    if request.is_batch:
        jobs = planning.into_folder(jobs[0], planning.expand(request.sources), request.out_dir)
    planning.check(jobs, reads, [*(request.reports or ()), *filter(None, [request.depfile, request.encodings])])
    if request.output and request.output.lower().endswith(JSON) and not jobs[0].writes_folder:
        print_warning(f"{request.output} will be a .pt2 archive, whatever its name; --report FILE.json writes JSON")
    return jobs


def _run_one(request: Request, job: Job) -> Outcome:
    with Progress(enabled=not request.quiet) as progress:
        return attempt(job, lambda stage: progress.show(f"{job.source.name}: {stage}"))


def _run_batch(request: Request, jobs: list[Job]) -> list[Outcome]:
    from lowering.driver import batch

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
            prepare=partial(_prepare_worker, request.imports, debug=process.debugging),
            on_stage=lambda job, stage: progress.show(f"{job.source.name}: {stage}"),
            on_done=on_done,
        )


def _prepare_worker(imports: list[str] | None, *, debug: bool) -> None:
    process.prepare(debug=debug)
    sys.stdout = sys.stderr
    plugins.import_modules(imports)


def _write_reports(request: Request, outcomes: list[Outcome], seconds: float) -> None:
    """Files come first, since the reader of the standard output may go away."""
    first, is_batch, dry_run = outcomes[0], request.is_batch, request.dry_run

    def document() -> object:
        return batch_json(outcomes, seconds) if is_batch else first.to_json()

    def page() -> str:
        return view.batch_as_markdown(outcomes, seconds, dry_run=dry_run) if is_batch else view.as_markdown(first)

    for path in request.reports or ():
        write_text(path, json_text(document()) + "\n" if path.suffix.lower() in JSON else page())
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
