"""Measure lowering/targets/data/*.toml: `python -m surveys.probe [TARGET...]`, or `make targets`.

Verdicts are kept in .cache/probe by the case's name and the packages' versions, so a rerun tries only what is new.
"""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import re
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch

from lowering.bridge import decompositions
from lowering.ir import ops
from lowering.targets import reading
from surveys import learning, probes, samples
from surveys.batches import Judge, Verdict
from surveys.probes import Probe


class Settings(NamedTuple):
    """What no call of one op shows, and so is taken from the back end's docs."""

    description: str
    packages: tuple[str, ...]
    state: bool
    moves_codes: bool = False


SETTINGS = {
    "onnx": Settings("ONNX Runtime", ("onnxruntime", "onnxscript"), state=False),
    "executorch": Settings(
        "ExecuTorch: XNNPACK, with portable kernels for the rest", ("executorch",), True, moves_codes=True
    ),
    "litert": Settings("LiteRT", ("litert-torch", "ai-edge-litert"), state=False),
    "openvino": Settings("OpenVINO on a CPU", ("openvino",), state=False),
    "coreml": Settings("Core ML for iOS 18; measured by converting alone", ("coremltools",), state=True),
}
_NO_KERNEL = re.compile("no kernel for|No ONNX function found|Lowering not found|Unsupported fx node")
_MOST_FAILURES = 4  # of an op that has never worked


def _versions(target: str) -> str:
    return ", ".join(f"{name} {version(name).partition('+')[0]}" for name in (*SETTINGS[target].packages, "torch"))


def _journal(target: str) -> Path:
    return probes.CACHE / (re.sub(r"[^\w.]+", "-", _versions(target)) + ".jsonl")


def read_verdicts(target: str) -> dict[str, Verdict]:
    lines = _journal(target).read_text().splitlines() if _journal(target).exists() else []
    return {name: Verdict(*verdict) for name, *verdict in map(json.loads, lines)}


def _worth_trying(cases: Sequence[Probe], verdicts: Mapping[str, Verdict]) -> list[Probe]:
    """All cases of the ops that have worked, and the next of each other op that may yet."""
    by_op = defaultdict[str, list[Probe]](list)
    for probe in cases:
        by_op[probe.op].append(probe)
    chosen = []
    for group in by_op.values():
        known = [verdicts[probe.case.name] for probe in group if probe.case.name in verdicts]
        new = [probe for probe in group if probe.case.name not in verdicts]
        most = 2 if any(_NO_KERNEL.search(verdict.cause) for verdict in known) else _MOST_FAILURES
        if any(verdict.kind == "ok" for verdict in known):
            chosen += new
        elif len(known) < (most if len(group) > 5 or most > 2 else 1):
            chosen += new[: most - 1 if known else 1]
    names = {probe.case.name for probe in chosen}
    return [probe for probe in cases if probe.case.name in names]


def measure(target: str, cases: Sequence[Probe]) -> None:
    verdicts, judge, start = read_verdicts(target), None, time.monotonic()
    while chosen := _worth_trying(cases, verdicts):
        judge = judge or Judge(target)
        with _journal(target).open("a", buffering=1) as journal:
            for case, verdict in judge.verdicts([probe.case for probe in chosen]):
                verdicts[case.name] = verdict
                journal.write(json.dumps([case.name, *verdict]) + "\n")
        print(f"{target}: {len(chosen)} more cases; {judge.programs} programs in {time.monotonic() - start:.0f} s")
    write_table(target, cases)


def _is_dispensable(op: str) -> bool:
    return not ops.is_core(op) and decompositions.has_step(op)


def write_table(target: str, cases: Sequence[Probe]) -> None:
    verdicts = read_verdicts(target)
    tried = [(probe, verdicts[probe.case.name].kind == "ok") for probe in cases if probe.case.name in verdicts]
    table = learning.learn(
        [learning.Trial(probe.case.name, probe.uses, works) for probe, works in tried], _is_dispensable
    )
    dynamic = [works for probe, works in tried if probe.case.example]
    data_dependent = {str(sample) for sample in samples.data_dependent()}
    settings = dict(
        version=reading.VERSION,
        description=SETTINGS[target].description,
        probed=_versions(target),
        dynamic=sum(dynamic) > len(dynamic) / 2,
        data_dependent=any(works for probe, works in tried if probe.case.name in data_dependent),
        state=SETTINGS[target].state,
        moves_codes=SETTINGS[target].moves_codes,
    )
    (reading.DATA / f"{target}.toml").write_text(learning.as_toml(table, settings))
    kinds = Counter(verdicts[probe.case.name].kind for probe, _ in tried)
    print(f"{target}: {len(table.ops)} ops, from {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}")
    for name in table.unexplained:
        print(f"  no fact tells it from a case that works: {name}: {verdicts[name].cause[:120]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m surveys.probe", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(SETTINGS)}; all by default")
    parser.add_argument("--jobs", type=int, default=2, help="how many back ends to probe at once")
    parser.add_argument("--sources", nargs="+", choices=probes.SOURCES, default=probes.SOURCES)
    parser.add_argument("--cached", action="store_true", help="only learn again from the verdicts so far")
    options = parser.parse_args()
    targets = options.targets or list(SETTINGS)
    if unknown := set(targets) - SETTINGS.keys():
        parser.error(f"there is no target {min(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    cases, workers = probes.collect(options.sources), []
    for target in [] if options.cached else targets:
        if len(running := [worker.sentinel for worker in workers if worker.is_alive()]) >= options.jobs:
            wait(running)
        workers.append(multiprocessing.get_context("fork").Process(target=measure, args=(target, cases), name=target))
        workers[-1].start()
    for worker in workers:
        worker.join()
    if failed := [worker.name for worker in workers if worker.exitcode]:
        raise SystemExit(f"the probing of {', '.join(failed)} did not finish")
    for target in targets if options.cached else []:
        write_table(target, cases)


if __name__ == "__main__":
    main()
