"""One file in, one output out. The output appears only when it is whole and has passed its checks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lowering.analysis.snapshot import Outline
from lowering.archive.staging import staged_file
from lowering.driver import pipeline, requirements
from lowering.driver.outcomes import Outcome
from lowering.driver.recipe import Recipe
from lowering.driver.report import Report
from lowering.errors import Mismatch
from lowering.ir import bundle, storage
from lowering.ir.program import Program
from lowering.passes.applying import Checkpoint
from lowering.support.failures import BUG, Failure

Announce = Callable[[str], None]


@dataclass(frozen=True)
class Job(Recipe):
    """A recipe, and the one file that it is for."""

    source: Path
    destination: Path | None  # None only in a dry run
    dry_run: bool = False
    dump_after: tuple[str, ...] = ()  # names of passes
    diff: bool = False

    @property
    def writes_folder(self) -> bool:
        return any(step.writes_folder for step in self.passes)

    @property
    def dumps(self) -> dict[int, Path]:
        """The intermediate files, by the position of their pass: OUT.after-complex.pt2, OUT.after-complex-2.pt2."""
        found, names = {}, [step.name for step in self.passes]
        for position, name in enumerate(names):
            if self.destination and name in self.dump_after:
                repeat = f"-{count + 1}" if (count := names[:position].count(name)) else ""
                found[position] = Path(f"{str(self.destination).removesuffix('.pt2')}.after-{name}{repeat}.pt2")
        return found

    def outcome(self, report: Report | None = None, failure: Failure | None = None) -> Outcome:
        return Outcome(str(self.source), str(self.destination or ""), report, failure)


class Unverified(Mismatch):
    """The output differed from the input, and so was not written."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"{report.output or 'the output'} was not written: {report.verification}")
        self.report = report


def attempt(job: Job, announce: Announce) -> Outcome:
    """Like `run`, with any error as part of the result."""
    try:
        return job.outcome(run(job, announce))
    except Exception as error:
        failure = Failure.of(error)
        if failure.status == BUG and (fault := pipeline.fault_in(lambda: storage.load(job.source))):
            failure = Failure.of(fault)._replace(traceback=failure.traceback)
        return job.outcome(error.report if isinstance(error, Unverified) else None, failure)


def run(job: Job, announce: Announce = lambda stage: None) -> Report:
    start = time.perf_counter()
    pipeline.check_order(job.passes)
    announce("reading")
    program = storage.load(job.source)
    size, before = job.source.stat().st_size, Outline.of(program)
    original = program.copy() if job.verify else None
    passes = pipeline.Run(program, job.passes)
    steps: list[Checkpoint] = []
    for position, step in enumerate(job.passes):
        announce(step.name)
        passes.apply(step, with_diff=job.diff)
        if job.verify:
            steps += passes.take_checkpoints()
        if dump := job.dumps.get(position):
            storage.save(passes.sign(program.copy()), dump)
    passes.sign(program)
    parts = passes.reports[-1].changes.bundle if passes.reports else None
    # A report goes from a batch's worker to its parent, so it holds nothing of the program.
    entries = [entry._replace(changes=replace(entry.changes, bundle=None)) for entry in passes.reports]
    after = Outline.of(program) if job.passes else before
    report = Report(str(job.source), str(job.destination or ""), before, after, entries, size, requirements=job.require)
    report.dumps = list(map(str, job.dumps.values()))
    report.group_by_block(program)
    if not parts:
        requirements.check(program, job.require)
    announce("writing")
    draft = _stage_folder(job, program, parts, report) if parts else _stage_file(job, program, report)
    with draft as result:
        if original is not None:
            from lowering.tools.verification import compare

            announce("verifying")
            report.verification = compare.verify(
                original, result(), inputs=job.inputs, atol=job.atol, rtol=job.rtol, steps=steps
            )
            if not report.verification:
                report.seconds = time.perf_counter() - start
                raise Unverified(report)
    report.written, report.seconds = not job.dry_run, time.perf_counter() - start
    return report


@contextlib.contextmanager
def _stage_file(job: Job, program: Program, report: Report) -> Iterator[Callable[[], Program | Path]]:
    """Write a draft, and yield the way to read it back. It becomes the output if the block ends well."""
    if job.dry_run or job.destination is None:
        report.output_bytes, report.is_size_estimated = _count_bytes(program), True
        yield lambda: program
        return
    with staged_file(job.destination) as draft:
        with draft.open("wb") as file:
            storage.write(program, file)
        report.output_bytes = draft.stat().st_size
        yield lambda: storage.load(draft)


@contextlib.contextmanager
def _stage_folder(
    job: Job, whole: Program, parts: bundle.Bundle, report: Report
) -> Iterator[Callable[[], Program | Path]]:
    """Like `_stage_file`. Parts run only from a folder, so a dry run that verifies writes them to a temporary one."""
    from tempfile import TemporaryDirectory

    def check_parts() -> Iterator[tuple[str, Program]]:
        for name, part in parts.programs():
            requirements.check(part, job.require)
            report.files.append(name)
            yield name, part
            del part  # each is dropped before the next is made

    if job.dry_run and not job.verify:
        report.output_bytes, report.is_size_estimated = sum(_count_bytes(part) for _, part in check_parts()), True
        yield lambda: whole
        return
    with TemporaryDirectory() if job.dry_run or job.destination is None else bundle.staged(job.destination) as draft:
        report.output_bytes = bundle.write(parts._replace(programs=check_parts), whole, Path(draft))
        yield lambda: Path(draft)


def _count_bytes(program: Program) -> int:
    """What the members would hold. Each is read, so that a dry run finds the damage that a real one would."""
    return sum(len(chunk) for blob in storage.members_of(program).values() for chunk in blob.chunks())
