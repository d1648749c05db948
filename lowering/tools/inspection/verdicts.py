"""What a target will refuse in a program, and which of it the passes can mend."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lowering.errors import Site
from lowering.ir.graph import Node
from lowering.ir.paths import joined, pattern_of
from lowering.passes import options, registry
from lowering.passes.base import Choice, Obstacle, Phase
from lowering.support.sections import Section, Table, plural
from lowering.targets import delegation
from lowering.targets.backends.formats import BACKENDS
from lowering.targets.fit import Fit
from lowering.targets.target import Target
from lowering.tools import choosing
from lowering.tools.inspection import obstacles, summary
from lowering.tools.targets import is_installed

_PLACES = 3  # that are shown for one reason


class Group(NamedTuple):
    """The nodes that are refused for one reason, and share a fate."""

    reason: str
    choice: Choice | None
    sites: list[Site]

    @property
    def fix(self) -> str:
        return options.spell(self.choice.step) if self.choice else ""


class Verdict:
    """What `run --target` is expected to do, as far as can be told without torch."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.choices = list(choosing.offer_passes(fit))
        self.refusals = choosing.find_refusals(fit, self.choices)
        self.menders: dict[Node, Choice | None] = dict.fromkeys(fit.objections)
        for choice in reversed(self.choices):
            self.menders |= dict.fromkeys(fit.objections.keys() & choice.nodes, choice)
        self.menders |= dict.fromkeys(node for refusal in self.refusals for node in refusal.nodes)
        self.left = sum(choice is None for choice in self.menders.values())
        self.is_legal = not (fit.objections or self.choices or self.refusals)

    def groups(self) -> list[Group]:
        """Those that nothing mends come last, where they stay on the screen."""
        groups: dict[tuple[int, str], Group] = {}
        for node, choice in self.menders.items():
            order = next((at for at, other in enumerate(self.choices) if other is choice), len(self.choices))
            reason = f"{self.fit.target.name} {self.fit.objections[node]}"
            groups.setdefault((order, reason), Group(reason, choice, [])).sites.append(node.site)
        return [groups[key] for key in sorted(groups, key=lambda key: (key[0], -len(groups[key].sites)))]

    def describe_outcome(self) -> str:
        if self.is_legal:
            return "takes it as it is"
        stuck = ([plural(self.left, "node")] if self.left else []) + [refusal.what for refusal in self.refusals]
        if stuck:
            return f"no pass mends {'; '.join(stuck)}"
        return f"needs {', '.join(choice.step.name for choice in self.choices)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "legal": self.is_legal,
            "mendable": not self.left and not self.refusals,
            "refused": len(self.menders),
            "left": self.left,
            "passes": [options.spell(choice.step) for choice in self.choices],
        }


def overview(verdicts: Sequence[Verdict]) -> Section:
    rows = [(verdict.fit.target.name, len(verdict.menders), verdict.describe_outcome()) for verdict in verdicts]
    data = {verdict.fit.target.name: verdict.to_json() for verdict in verdicts}
    return Section("Targets", (), [Table("", ["target", "nodes refused", "outlook"], rows, None)], data)


def details(verdict: Verdict, command: str, *, all_places: bool) -> dict[str, Section]:
    """The sections by their keys in the JSON form. `obstacles` has the keys that it has without a target."""
    name, groups = verdict.fit.target.name, verdict.groups()
    found, lines = list[Obstacle](), list[str]()
    for choice in (*verdict.choices, None):
        own = [group for group in groups if group.choice is choice]
        found += (Obstacle(f"{_count_nodes(group)}{_first_place(group)}", group.fix) for group in own)
        if choice and not choice.nodes and not verdict.fit.objections:
            found.append(Obstacle(choice.reason, options.spell(choice.step)))
        if own or (choice and not verdict.fit.objections):
            lines += ["", _introduce(choice)]
        lines += (line for group in own for line in _list_places(group, None if all_places else _PLACES))
    if verdict.refusals:
        lines += ["", "No pass mends the export itself:"]
    for refusal in verdict.refusals:
        reasons = dict.fromkeys(problem.reason for problem in refusal.problems) or [refusal.what]
        found += (Obstacle(f"{reason}: {refusal.advice}", "") for reason in reasons)
        lines += [*(f"  {reason}" for reason in reasons), f"    hint: {refusal.advice}"]
    lines += (f"note: -p {fix} binds {what}" for what, fix in _find_unchosen_bindings(verdict))
    if fallen := delegation.find_fallen(verdict.fit.program, verdict.fit.target):
        lines += ["", *delegation.describe(fallen, shows_all=all_places)]
    total = verdict.fit.program.graph.node_count
    head = f"{name} refuses {len(verdict.menders):,} of {plural(total, 'node')}"
    head = f"{name} takes the program as it is" if verdict.is_legal else head
    if verdict.menders:
        head += f"; {len(verdict.menders) - verdict.left:,} can be mended" if verdict.left else "; all can be mended"
    data = {"name": name, **verdict.to_json(), "reasons": list(map(_group_json, groups))}
    data["off_delegate"] = [entry.to_json() for entry in fallen]
    return {
        "target": Section("", data=data),
        "obstacles": Section(f"Obstacles for {name}", [head, *lines], data=summary.obstacles(found, command).data),
    }


def _introduce(choice: Choice | None) -> str:
    if choice is None:
        return "No pass mends these. Change the model, or add a rule with a plug-in:"
    _, _, cautions = choice.reason.partition("; ")
    return f"{choice.step.name} mends these" + (f" ({cautions}):" if cautions else ":")


def _find_unchosen_bindings(verdict: Verdict) -> Iterator[Obstacle]:
    """A pass that binds inputs may mend what is left, once the user says to what."""
    chosen = {choice.step.name for choice in verdict.choices}
    for pass_class in map(registry.find, registry.names()) if verdict.left else ():
        if pass_class.phase is Phase.BIND and pass_class.name not in chosen:
            yield from pass_class.obstacles(verdict.fit.program)


def _count_nodes(group: Group) -> str:
    return f"{group.reason} ({plural(len(group.sites), 'node')})"


def _first_place(group: Group) -> str:
    site = group.sites[0]
    return f", {'first ' if len(group.sites) > 1 else ''}{_spell_place(site.module, site)}"


def _spell_place(module: str, site: Site) -> str:
    words = (f"in {module}" if module else "", f"at {site.line}" if site.line else "")
    return " ".join(filter(None, words)) or f"at node {site.node}"


def _list_places(group: Group, limit: int | None) -> Iterator[str]:
    """Modules that differ only in their numbers are one place."""
    places: dict[tuple[str, str], list[Site]] = {}
    for site in group.sites:
        places.setdefault((pattern_of(site.module), site.line), []).append(site)
    shown = list(places.values())[: limit if limit and len(places) > limit + 1 else None]
    yield f"  {_count_nodes(group)}"
    for sites in shown:
        yield f"    {_spell_place(joined([site.module for site in sites]), sites[0])}"
        if sites[0].code and group.choice is None:
            yield f"      {sites[0].code}"
    if hidden := len(places) - len(shown):
        yield f"    ... and in {hidden:,} more places (--all lists them)"


def _group_json(group: Group) -> dict[str, Any]:
    counts = Counter((site.module, site.line, site.code) for site in group.sites)
    places = [dict(module=module, line=line, code=code, nodes=count) for (module, line, code), count in counts.items()]
    return {"reason": group.reason, "op": group.sites[0].op, "fix": group.fix or None, "places": places}


def command(path: str, target: Target, verdicts: Sequence[Verdict]) -> str:
    """The `run` command, for a shell; empty if no pass would help."""
    if not any(verdict.left < len(verdict.menders) or (verdict.choices and not verdict.left) for verdict in verdicts):
        return ""
    name = str(target.files[0]) if target.files else target.name
    flags = ["--target", os.path.join(os.curdir, name) if name.startswith("-") else name]
    can_verify = not target.backend or is_installed(BACKENDS[target.backend])
    return obstacles.spell_run(path, [verdict.fit.program for verdict in verdicts], flags, can_verify=can_verify)
