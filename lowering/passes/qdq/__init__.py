"""The `qdq` pass. `analysis` finds the parameters, `records` stores them, and `exported` reads them back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from lowering.analysis.structure.selection import select
from lowering.errors import BadInput, CannotLower
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.base import Changes, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.passes.qdq import abridging, folding, listing, ops, records, restoring, seal
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.report import VERSION, Survey
from lowering.passes.qdq.seal import State
from lowering.support.sections import Section, plural

_CHANGED = "the graph changed after its Q/DQ nodes were folded, so their records no longer hold"
_START_OVER = "go back to the program that has its Q/DQ nodes, and make qdq:mode=fold the last change to it"
_STATE_TEXT = {
    State.NONE: "no records in the file: -p qdq writes them",
    State.ANNOTATED: "the parameters are recorded",
    State.OUTDATED: "the graph changed after the records were written: -p qdq writes them again",
    State.FOLDED: "the parameters are recorded, and the activations' Q/DQ nodes are folded",
    State.BROKEN: _CHANGED,
}


@dataclass(frozen=True)
class Qdq(Pass):
    """Record each tensor's quantization parameters, and where it must be requantized.

    mode=annotate changes no result. mode=fold also removes the Q/DQ nodes of activations, which leaves a
    float program; those of weights stay. mode=restore puts them back, unless the graph has changed since.
    A back end reads the records with `lowering.qparams`.
    """

    name = "qdq"
    fidelity = Fidelity.EXACT
    phase = Phase.RECORDS
    traits = (Trait.LISTS_QPARAMS,)

    mode: Literal["annotate", "fold", "restore"] = option("annotate", "What happens to the Q/DQ nodes.")
    only: tuple[str, ...] = option((), "Fold and report on these modules alone: globs, or kinds such as @attention.")
    skip: tuple[str, ...] = option((), "Neither fold nor report on these modules.")

    def check_order(self, later: list[Pass]) -> None:
        if self.mode == "restore" and (self.only or self.skip):
            raise BadInput("qdq: mode=restore puts every node back, so it takes no only or skip")
        for step in later if self.mode == "fold" else ():
            if isinstance(step, Qdq) and step.mode == "restore":
                break
            if Trait.REWRITES in type(step).traits:
                cure = "use mode=annotate" if step.writes_folder else f"put -p {step.name} before -p qdq:mode=fold"
                raise BadInput(f"{step.name} would change the graph under the records of qdq:mode=fold", hint=cure)

    def apply(self, program: Program) -> Changes:
        state = seal.state(program)
        if state is State.BROKEN:
            raise CannotLower(_CHANGED, problems=seal.suspects(program), hint=_START_OVER)
        if state is State.NONE and self.mode == "restore":
            raise CannotLower("there are no records to restore from", hint="qdq:mode=fold writes them")
        if state is State.FOLDED and self.mode == "annotate":
            whole = _restore_copy(program)
            survey = Survey(Analysis(whole), select(whole, self.only, self.skip))
            return _report_survey("the program is folded, and its records stand", _fill_survey(survey))
        was_folded = state is State.FOLDED
        restored = restoring.restore(program) if was_folded else 0
        records.erase(program)
        analysis, selected = Analysis(program), select(program, self.only, self.skip)
        survey = _fill_survey(Survey(analysis, selected))
        recorded = f"recorded the parameters of {plural(survey.counts['tensors'], 'tensor')}"
        if self.mode == "fold":
            folded = folding.fold(analysis, selected)
            changes = _report_survey(f"{recorded}, and removed {plural(folded.nodes, 'Q/DQ node')}", survey)
            changes.counts |= {"removed": folded.nodes, "copies": folded.copies}
            changes.left = folded.left
            changes.fidelity = Fidelity.LOSSY if folded.nodes != restored else None
        elif self.mode == "restore":
            folding.annotate(analysis)
            changes = _report_survey(f"put back {plural(restored, 'Q/DQ node')}", survey)
            changes.counts["restored"] = restored
        else:
            folding.annotate(analysis)
            changes = _report_survey(recorded, survey)
        changes.left += analysis.unread
        if not analysis.calls and not analysis.unread:
            changes.summary = "found no quantize or dequantize op"
            changes.tables = [table for table in changes.tables if table.title == "Findings"]
        return changes

    @classmethod
    def make_way(cls, program: Program, step: Pass) -> None:
        """Records keep the values that they name alive, which would change what a rewrite does."""
        if Trait.REWRITES in type(step).traits and seal.state(program) in (State.ANNOTATED, State.OUTDATED):
            records.erase(program)
        elif step.writes_folder and seal.state(program) is State.FOLDED:
            records.update_graph(program.graph, seal="")  # no part will have this graph, and `reconcile` says so

    @classmethod
    def reconcile(cls, program: Program) -> list[str]:
        state = seal.state(program)
        if state in (State.ANNOTATED, State.FOLDED) or records.of_graph(program.graph).get("mode") == "broken":
            return []
        records.erase(program)
        if state is State.BROKEN:
            records.update_graph(program.graph, mode="broken")
            return [f"{_CHANGED}; they were dropped, and qdq:mode=restore will refuse"]
        folding.annotate(Analysis(program))
        return []

    @classmethod
    def undo(cls, program: Program) -> tuple[Program, str] | None:
        if seal.state(program) is not State.FOLDED:
            return None
        return _restore_copy(program), "with the folded Q/DQ nodes put back"

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        state = seal.state(program)
        head = {"version": VERSION, "records": state.name.lower()}
        if state is State.BROKEN:
            return Section("Quantization", [_CHANGED], data=head)
        whole = _restore_copy(program) if state is State.FOLDED else program
        is_quantized = any(node.op in families.QDQ or ops.is_fake_quantize(node) for node in whole.graph.walk())
        if not is_quantized and not detailed:
            return None
        analysis = Analysis(whole)
        survey = Survey(analysis)
        survey.overview()
        if detailed:
            survey.details()
            table, survey.data["tensors"] = listing.tensors(analysis)
            survey.tables.insert(0, table)
        data = head | {"counts": survey.counts} | survey.data
        if not is_quantized:
            return Section("Quantization", ["no quantize or dequantize op"], data=data)
        lines = [*survey.lines, *(problem.reason for problem in analysis.unread), _STATE_TEXT[state]]
        return Section("Quantization", lines, [table for table in survey.tables if table.rows], data)

    @classmethod
    def abridge(cls, annotation: Any) -> str | None:
        return abridging.abridge(annotation)

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        count = (
            0 if records.KEY in program.annotations else sum(node.op in families.QDQ for node in program.graph.walk())
        )
        return [Obstacle(f"{plural(count, 'Q/DQ node')} with no records", cls.name)] if count else []


def _restore_copy(program: Program) -> Program:
    whole = program.copy()
    restoring.restore(whole)
    return whole


def _fill_survey(survey: Survey) -> Survey:
    survey.overview()
    survey.details()
    return survey


def _report_survey(summary: str, survey: Survey) -> Changes:
    return Changes("\n".join([summary, *survey.lines]), survey.counts, survey.tables, survey.data)
