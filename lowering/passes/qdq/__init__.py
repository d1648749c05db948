"""The `qdq` pass. `analysis` finds the parameters, `records` stores them, and `exported` reads them back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

from lowering.analysis.structure.selection import select
from lowering.errors import BadInput, CannotLower
from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.base import Changes, Choice, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.passes.qdq import abridging, findings, folding, listing, ops, records, restoring, seal
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.report import VERSION, Survey
from lowering.passes.qdq.seal import State
from lowering.support.sections import Section, Table, plural

if TYPE_CHECKING:
    from lowering.targets.fit import Fit

_BAD_NUMBERS: tuple[str, ...] = ("bad_scale", "zero_point_out_of_range")
_ON_MOVES = ("params_change", "inputs_differ")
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
    mode=repair mends what the findings name, and may be lossy. A back end reads the records with `lowering.qparams`.
    """

    name = "qdq"
    fidelity = Fidelity.EXACT
    phase = Phase.RECORDS
    traits = (Trait.LISTS_QPARAMS, Trait.REWRITES_QDQ)

    mode: Literal["annotate", "fold", "restore", "repair"] = option("annotate", "What happens to the Q/DQ nodes.")
    only: tuple[str, ...] = option((), "Fold and report on these modules alone: globs, or kinds such as @attention.")
    skip: tuple[str, ...] = option((), "Neither fold nor report on these modules.")
    requantize: bool = option(False, "For repair: add exact requantize steps, in place of sharing a coarser scale.")

    def __post_init__(self) -> None:
        if self.requantize and self.mode != "repair":
            raise BadInput("qdq: requantize is an option of mode=repair")

    def check_order(self, later: list[Pass]) -> None:
        if self.mode == "restore" and (self.only or self.skip):
            raise BadInput("qdq: mode=restore puts every node back, so it takes no only or skip")
        for step in later if self.mode == "fold" else ():
            if isinstance(step, Qdq) and step.mode in ("restore", "repair"):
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
        renamed, selected = ops.rename_old_ops(program), select(program, self.only, self.skip)
        if self.mode == "repair":
            return self._repair(program, selected)
        analysis = Analysis(program)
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
        changes.warnings += [f"{plural(renamed, 'op')} of pt2e_quant became torchao's"] if renamed else []
        changes.warnings += _describe_subclasses(program)
        if not (analysis.calls or analysis.fakes or analysis.unread):
            changes.summary = "found no quantize or dequantize op"
            changes.tables = [table for table in changes.tables if table.title == "Findings"]
        return changes

    def _repair(self, program: Program, selected: Callable[[Node], bool]) -> Changes:
        from lowering.passes.qdq.repairing import Repairer, bound_error

        repairer = Repairer(program, selected)
        left, repairs = repairer.run(may_requantize=self.requantize), repairer.repairs
        analysis = Analysis(program)
        survey = _fill_survey(Survey(analysis, select(program, self.only, self.skip)))
        folding.annotate(analysis)
        costs = [repair.steps for repair in repairs if repair.steps]
        cost = f"{len(costs):,} cost up to {max(costs):.3g} steps" if costs else "none costs a step"
        changes = _report_survey(f"made {plural(len(repairs), 'repair')}; {cost}", survey)
        rows = [
            (repair.module or "(top level)", repair.tensor, repair.change, f"{repair.steps:.3g}") for repair in repairs
        ]
        changes.tables.insert(0, Table("Repairs", ["module", "tensor", "change", "steps"], rows))
        changes.counts["repairs"], changes.left = len(repairs), left
        keys = "module", "tensor", "change", "steps"
        changes.data["repairs"] = [dict(zip(keys, repair, strict=False)) for repair in repairs]
        changes.fidelity = Fidelity.LOSSY if costs else Fidelity.ROUNDING if repairs else None
        changes.error_bound = bound_error(repairs) or None
        return changes

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        target = fit.target
        refused = _BAD_NUMBERS + (_ON_MOVES if target.moves_codes else ())
        found = [finding for finding in fit.analyse(_find_findings) if finding.kind in refused]
        if not found:
            return None
        loss = "" if target.requantizes and {finding.kind for finding in found} <= {*_ON_MOVES} else "; it may be lossy"
        reason = f"{target.name} refuses {plural(len(found), 'finding')}, such as that {found[0].text}{loss}"
        return Choice(cls("repair", requantize=target.requantizes), reason)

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
        if ops.has_old_names(whole):
            ops.rename_old_ops(whole := whole.copy())
        is_quantized = any(node.op in families.QDQ or ops.is_fake_quantize(node) for node in whole.graph.walk())
        subclasses = _describe_subclasses(program)
        if not (is_quantized or detailed or subclasses):
            return None
        analysis = Analysis(whole)
        survey = Survey(analysis)
        survey.overview()
        if detailed:
            survey.details()
            survey.tables[:0], survey.data["tensors"] = listing.tensors(analysis)
        data = head | {"counts": survey.counts} | survey.data
        if subclasses or not is_quantized:
            return Section("Quantization", subclasses or ["no quantize or dequantize op"], data=data)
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
        found = [Obstacle(f"{plural(count, 'Q/DQ node')} with no records", cls.name)] if count else []
        for kind, group in groupby(sorted(_find_findings(program), key=itemgetter(0)), itemgetter(0)):
            first, *rest = group
            what = f"{plural(1 + len(rest), 'Q/DQ finding')}, such as that {first.text}"
            found.append(Obstacle(what, "" if kind == "dq_mismatch" else f"{cls.name}:mode=repair"))
        return found


def _find_findings(program: Program) -> list[findings.Finding]:
    ones = {node.op: node for node in program.graph.walk()}.values()
    if not any(node.op in families.QDQ or ops.is_fake_quantize(node) for node in ones):
        return []
    return findings.find(Analysis(program))


def _describe_subclasses(program: Program) -> list[str]:
    """Their scales lie inside pickles, which are never opened."""
    pickled = [weight.blob for weight in program.weights.values() if weight.is_pickled]
    if not (count := sum(b"torchao." in bytes(next(iter(blob.chunks()), b"")) for blob in pickled)):
        return []
    return [
        f"torchao.quantize_ left {plural(count, 'weight')} as tensor subclasses, which cannot be opened safely",
        "hint: call torchao.utils.unwrap_tensor_subclass(model) before export",
    ]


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
