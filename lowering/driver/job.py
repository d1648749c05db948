"""One file in, one output out. The output appears only when it is whole and has passed its checks."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lowering.analysis.snapshot import Outline
from lowering.archive.staging import staged_file, staged_files
from lowering.driver import pipeline, requirements, targeting
from lowering.driver.converting import Converter, Sessions
from lowering.driver.outcomes import Outcome
from lowering.driver.recipe import Recipe
from lowering.driver.report import Lesson, Report, TargetReport
from lowering.errors import BadInput, CannotLower, Mismatch, Problem, by_reason
from lowering.ir import bundle, storage
from lowering.ir.program import Program
from lowering.passes.applying import Checkpoint
from lowering.passes.base import Trait
from lowering.support.failures import Failure
from lowering.support.sections import plural
from lowering.targets import delegation
from lowering.targets.backends.failures import Failed
from lowering.targets.backends.formats import BACKENDS, Backend

Announce = Callable[[str], None]
MOST_ROUNDS = 8  # of mending


@dataclass(frozen=True)
class Job(Recipe):
    """A recipe, and the one file that it is for."""

    source: Path
    destination: Path | None  # None only in a dry run
    format: Backend | None = None  # the back end whose own file is written; None for a .pt2
    dry_run: bool = False
    dump_after: tuple[str, ...] = ()  # names of passes
    diff: bool = False
    encodings: Path | None = None  # where the quantization parameters of an .onnx output go

    @property
    def writes_folder(self) -> bool:
        return any(step.writes_folder for step in self.passes)

    @property
    def is_output_folder(self) -> bool:
        return self.format.is_folder if self.format else self.writes_folder

    @property
    def backend(self) -> Backend | None:
        """The one that must be installed: to convert the output, or to judge it."""
        return self.format or (BACKENDS.get(self.target.backend) if self.target and self.verify else None)

    @property
    def companions(self) -> list[Path]:
        """The files that may be written beside the output."""
        return self.format.companions(self.destination) if self.format and self.destination else []

    @property
    def dumps(self) -> list[Path]:
        """The intermediate files that are known before the run. A target may choose each pass once more."""
        names = [step.name for step in self.passes] + (list(self.dump_after) if self.target else [])
        paths = (self.dump_path(names[: position + 1]) for position in range(len(names)))
        return [path for path in paths if path]

    def dump_path(self, applied: list[str]) -> Path | None:
        """Where the program goes after these passes, if anywhere: OUT.after-complex.pt2, OUT.after-complex-2.pt2."""
        name = applied[-1]
        if self.destination is None or name not in self.dump_after:
            return None
        repeat = f"-{count}" if (count := applied.count(name)) > 1 else ""
        return Path(f"{str(self.destination).removesuffix('.pt2')}.after-{name}{repeat}.pt2")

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
        with pipeline.blaming_input(lambda: storage.load(job.source)):
            return job.outcome(run(job, announce))
    except Exception as error:
        return job.outcome(error.report if isinstance(error, Unverified) else None, Failure.of(error))


def run(job: Job, announce: Announce = lambda stage: None) -> Report:
    """Where the back end fails on the output, the form that is to blame is banned, and the run starts over."""
    start, lessons = time.perf_counter(), list[Lesson]()
    if job.target and job.backend and not job.backend.keeps_state:
        job = replace(job, target=replace(job.target, state=False))
    with contextlib.ExitStack() as stack:
        sessions = Sessions(stack)
        for rounds_left in reversed(range(MOST_ROUNDS + 1)):
            try:
                return _run_round(job, announce, sessions, lessons, start)
            except (Failed, Unverified):
                if not rounds_left or not job.target or job.encodings or not (learnt := sessions.learn(job, announce)):
                    raise
                lessons += learnt
                job = replace(job, target=replace(job.target, learnt=tuple(lesson.ban for lesson in lessons)))
            except CannotLower as error:
                error.problems += tuple(Problem(lesson.message, lesson.site) for lesson in lessons)
                raise
    raise AssertionError("the last round returns or raises")


def _run_round(job: Job, announce: Announce, sessions: Sessions, lessons: list[Lesson], start: float) -> Report:
    pipeline.check_order(job.passes)
    announce("reading")
    program = storage.load(job.source)
    _check_holds_all(job, program)
    size, before = job.source.stat().st_size, Outline.of(program)
    original = program.copy() if job.verify else None
    passes = pipeline.Run(program, job.passes)
    applied: list[str] = []
    dumps: list[str] = []
    spared = Trait.REWRITES_QDQ if job.encodings else None
    for step, model, reason in targeting.steps(program, job.passes, job.target, spared):
        announce(step.name)
        starts_anew = Trait.STARTS_ANEW in type(step).traits
        if original and starts_anew and (steps := passes.pop_checkpoints()):
            _verify_so_far(job, original, passes.sign(program.copy()), steps)
        passes.apply(step, model, reason, with_diff=job.diff)
        applied.append(step.name)
        if job.verify and starts_anew:
            original, job = passes.sign(program.copy()), replace(job, inputs=None)
        elif job.verify:
            passes.take_checkpoints()
        if dump := job.dump_path(applied):
            storage.save(passes.sign(program.copy()), dump)
            dumps.append(str(dump))
    _check_holds_all(job, passes.sign(program))
    parts = passes.reports[-1].changes.bundle if passes.reports else None
    # A report goes from a batch's worker to its parent, so it holds nothing of the program.
    entries = [entry._replace(changes=replace(entry.changes, bundle=None)) for entry in passes.reports]
    after = Outline.of(program) if applied else before
    report = Report(str(job.source), str(job.destination or ""), before, after, entries, size, requirements=job.require)
    report.dumps = dumps
    if target := job.target:
        idle = [
            f"{name} was not needed, so nothing was dumped after it" for name in job.dump_after if name not in applied
        ]
        report.target = TargetReport(target.name, target.backend, target.probed, notes=idle, lessons=lessons)
        report.target.source = str(target.files[0]) if target.files else target.name
        report.target.fallen = delegation.find_fallen(program, target)
    report.group_by_block(program)
    if not parts:
        requirements.check(program, job.require)
        if job.target and not job.encodings:
            targeting.check(program, job.target, job.passes)
    announce("converting" if job.format else "writing")
    with contextlib.ExitStack() as stack:
        converter = sessions.start(job.backend, job, report.target) if job.backend and report.target else None
        if parts:
            result = stack.enter_context(_stage_folder(job, program, parts, report))
        elif converter and job.format:
            result = stack.enter_context(_stage_converted(job, job.format, program, converter, report))
        else:
            result = stack.enter_context(_stage_file(job, program, report))
        if original is not None:
            from lowering.tools.verification import compare

            announce("verifying")
            output, steps = result(), passes.pop_checkpoints()
            found = compare.verify(original, output, inputs=job.inputs, atol=job.atol, rtol=job.rtol, steps=steps)
            if job.target and not converter:
                found.notes.append(f"{job.target.name} extends no built-in target, so no back end ran the output")
            report.verification = converter.verify(original, output, found) if converter and found else found
            if not report.verification:
                report.seconds = time.perf_counter() - start
                raise Unverified(report)
    report.written, report.seconds = not job.dry_run, time.perf_counter() - start
    return report


def _check_holds_all(job: Job, program: Program) -> None:
    if job.format and program.others and not job.format.holds_several:
        hint = f"--target {job.format.name} with a .pt2 output lowers each"
        raise BadInput(f"{program.label} has several models, and a {job.format.suffix} file holds one", hint=hint)


def _verify_so_far(job: Job, original: Program, program: Program, steps: dict[str, list[Checkpoint]]) -> None:
    from lowering.tools.verification import compare

    if not (found := compare.verify(original, program, inputs=job.inputs, atol=job.atol, rtol=job.rtol, steps=steps)):
        raise Mismatch(f"{job.destination or 'the output'} was not written: {found}")


@contextlib.contextmanager
def _stage_converted(
    job: Job, backend: Backend, program: Program, converter: Converter, report: Report
) -> Iterator[Callable[[], Program | Path]]:
    """Like `_stage_file`, for the back end's own file. A dry run converts too."""
    draft: contextlib.AbstractContextManager[Path]
    if job.dry_run or job.destination is None:
        draft = contextlib.nullcontext(converter.scratch_path(job.destination))
    else:
        draft = staged_files(job.destination, partial(backend.check_replaceable, job.destination))
    with contextlib.ExitStack() as stack:
        encodings = stack.enter_context(staged_file(job.encodings)) if job.encodings and not job.dry_run else None
        path = stack.enter_context(draft)
        if job.encodings:
            text = _write_with_encodings(job, program, path, converter, report)
            if encodings:
                encodings.write_text(text, encoding="utf-8")
        else:
            converter.write(program, path)
        report.format = backend.suffix[1:]
        report.companions = sorted(other.name for other in path.parent.iterdir() if other != path)
        report.output_bytes = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())
        yield lambda: program


def _write_with_encodings(job: Job, program: Program, path: Path, converter: Converter, report: Report) -> str:
    """Return the text of the encodings."""
    from lowering.passes.qdq.encodings import mark

    assert job.target and report.target
    marked = mark(program)
    targeting.legalize_part("the float model", marked.program, job.target)
    document = marked.to_json(converter.write(program, path, marked.program))
    report.target.notes.append(f"{job.encodings} has the encodings of {plural(len(document['encodings']), 'tensor')}")
    for first, *rest in by_reason(marked.unsaid):
        report.target.warnings.append(
            f"encodings: {first.reason} ({plural(1 + len(rest), 'node')}, such as {first.site})"
        )
    return json.dumps(document) + "\n"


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
            if (
                job.target
                and report.target
                and (count := targeting.legalize_part(f"{name} of the folder", part, job.target))
            ):
                report.target.notes.append(f"legalized {plural(count, 'more node')} in {name}")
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
