"""The back end's part in a run: it converts the output, and with `--verify` its runtime is the judge."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING

from lowering.driver.recipe import Recipe
from lowering.driver.report import Lesson, TargetReport
from lowering.errors import CannotLower
from lowering.ir.program import Program
from lowering.targets.backends.failures import Refused

if TYPE_CHECKING:
    from lowering.targets.backends.formats import Backend
    from lowering.targets.backends.messages import Interface
    from lowering.targets.backends.session import Session
    from lowering.tools.verification.results import Verification


class Sessions:
    """The back end's child process serves every round of a job. It starts when it is first needed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._session: Session | None = None
        self._converter: Converter | None = None

    def start(self, backend: Backend, recipe: Recipe, report: TargetReport) -> Converter:
        from lowering.targets.backends import session

        self._session = self._session or self._stack.enter_context(session.started(backend))
        self._session.revive()
        self._converter = Converter(self._session, recipe, report)
        return self._converter

    def learn(self, recipe: Recipe, announce: Callable[[str], None]) -> list[Lesson]:
        """After the back end has failed. There is nothing to learn if no program got as far as it."""
        if not (self._session and self._converter and (program := self._converter.latest) and recipe.target):
            return []
        from lowering.driver import mending
        from lowering.tools.reduction.judges import by_backend

        judge = by_backend(self._session, runs=recipe.verify)
        lessons = (mending.learn(model, recipe.target, judge, announce) for model in program.models)
        return next(filter(None, lessons), [])


class Converter:
    """Serves one job, and adds what it finds to the report."""

    def __init__(self, session: Session, recipe: Recipe, report: TargetReport) -> None:
        self._session, self._recipe, self._report = session, recipe, report
        self._loaded: tuple[Program, Interface] | None = None
        self._written: tuple[Program, Path] | None = None
        self.latest: Program | None = None  # the one that was last given to the back end
        report.converter = session.backend.versions()

    def scratch_path(self, like: Path | None = None) -> Path:
        """For a file that is not to be kept, in a folder of its own."""
        return Path(mkdtemp(dir=self._session.scratch)) / (
            like.name if like else f"model{self._session.backend.suffix}"
        )

    def write(self, program: Program, path: Path, marked: Program | None = None) -> list[tuple[str, int]]:
        """Convert the output, and load it, since a runtime may refuse what its converter wrote.

        `marked` is converted in its place: the same with marks of encodings. Return the tensors that had them.
        """
        from lowering.targets.backends import shortfalls

        self.latest = program
        marks = self._session.convert(marked or program, path, has_marks=marked is not None)
        self._written = program, path
        for model in program.models:
            prefix = f"{model.name}: " if program.others else ""
            try:
                interface = self._load(model)
            except Refused as error:
                # The user's own target may stand for a runtime with more kernels than the one that is installed.
                if self._recipe.verify or not (self._recipe.target and self._recipe.target.files):
                    raise
                self._report.warnings.append(prefix + error.message)
            else:
                self._report.notes += (prefix + note for note in shortfalls.find_notes(model, interface))
                self._report.warnings += (prefix + text for text in shortfalls.find_warnings(model, interface))
        return marks

    def verify(self, original: Program, output: Program | Path, interpreted: Verification) -> Verification:
        """`interpreted` has shown that the passes are right. Return what the runtime shows."""
        from lowering.tools.verification import compare
        from lowering.tools.verification.candidate import parts_of

        backend, recipe = self._session.backend, self._recipe
        pairs: list[tuple[str, Program | None, Program]]
        if isinstance(output, Path):
            pairs = [(Path(part.label).name, None, part) for part in parts_of(output)]
        else:
            originals = original.models if original.others else [original] * len(output.models)
            pairs = [(theirs.name, ours, theirs) for ours, theirs in zip(originals, output.models, strict=True)]
        # A folder runs whole only in the interpreter, so each of its programs is compared with its own conversion.
        whole = replace(interpreted, comparisons=list(interpreted.comparisons) if isinstance(output, Path) else [])
        for name, reference, model in pairs:
            prefix = f"{name}: " if pairs[1:] else ""
            try:
                interface = self._load(model)
                if not backend.can_run:
                    continue
                inputs = recipe.inputs if reference else None
                part = compare.verify_converted(
                    reference or model, model, self._session, interface, inputs, recipe.atol, recipe.rtol
                )
            except CannotLower as error:
                error.message = prefix + error.message
                raise
            whole.comparisons += (row._replace(name=prefix + row.name) for row in part.comparisons)
            whole.notes += (prefix + note for note in part.notes if prefix + note not in interpreted.notes)
            whole.runtime = part.runtime
            if not part:
                break
        if backend.can_run:
            return whole
        interpreted.notes.append(f"{backend.runtime} runs only on macOS: it was converted, and the .pt2 was verified")
        return interpreted

    def _load(self, model: Program) -> Interface:
        self.latest = model
        if self._loaded is None or self._loaded[0] is not model:
            if self._written and model in self._written[0].models:
                path, method = self._written[1], model.name if self._written[0].others else ""
            else:
                path, method = self.scratch_path(), ""
                self._session.convert(replace(model, others=[]), path)
            self._loaded = model, self._session.load(path, method)
        return self._loaded[1]
