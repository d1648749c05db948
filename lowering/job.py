"""One file in, one output out. The output appears only when it is whole and has passed its checks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lowering import bundle, pipeline
from lowering.archive.staging import staged_file
from lowering.errors import Mismatch
from lowering.ir import storage
from lowering.passes.base import Pass
from lowering.report import Report
from lowering.snapshot import Snapshot


@dataclass(frozen=True)
class Job:
    source: Path
    destination: Path
    passes: tuple[Pass, ...] = ()
    verify: bool = False
    inputs: Path | None = None
    atol: float | None = None
    rtol: float | None = None


class Unverified(Mismatch):
    """The output differed from the input, and so was not written."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"{report.output} was not written: {report.verification}")
        self.report = report


def run(job: Job, announce: Callable[[str], None] = lambda stage: None) -> Report:
    start = time.perf_counter()
    pipeline.check_order(job.passes)
    announce("reading")
    program = storage.load(job.source)
    size, before = job.source.stat().st_size, Snapshot.of(program)
    original = program.copy() if job.verify else None
    passes = pipeline.apply(program, job.passes, announce)
    report = Report(str(job.source), str(job.destination), before, Snapshot.of(program), passes, size)
    parts = passes[-1].changes.bundle if passes else None
    announce("writing")
    with bundle.staged(job.destination) if parts else staged_file(job.destination) as draft:
        if parts:
            report.output_bytes = bundle.write(parts, program, draft)
        else:
            with draft.open("wb") as file:
                storage.write(program, file)
            report.output_bytes = draft.stat().st_size
        if original is not None:
            from lowering.verification import compare

            announce("verifying")
            written = draft if parts else storage.load(draft)
            report.verification = compare.verify(original, written, inputs=job.inputs, atol=job.atol, rtol=job.rtol)
            if not report.verification:
                report.seconds = time.perf_counter() - start
                raise Unverified(report)
    report.seconds = time.perf_counter() - start
    return report
