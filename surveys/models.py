"""Lower whole models as `lower-model run --target` does, and judge each .pt2 by the back end's stock converter.

    python -m surveys.models --backend coreml bert t5       two pairs
    python -m surveys.models --set drawn --lower-only       what cannot be lowered, with no back end

A line for each pair gives its verdict: ok; unlowered (by this tool); or, from the back end, refused, wrong, crashed or
slow. The status is 1 unless all are ok. A verdict is kept until the judged file, the judge or the back end changes.
The lowered files stay in .cache/survey/BACKEND/SET/NAME.pt2, and NAME.txt has the report's summaries or the error.
"""

import argparse
import multiprocessing
import signal
import sys
import traceback
import warnings
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

import fixtures
import lowering
from fixtures import architectures, blockers, drawn, operators
from lowering.driver import job
from lowering.errors import by_reason, suggestion
from lowering.targets import reading
from surveys import results, stock

PACKAGES = {
    "onnx": ("onnxruntime", "onnxscript", "onnx"),
    "executorch": ("executorch",),
    "litert": ("litert-torch",),
    "openvino": ("openvino",),
    "coreml": ("coremltools",),
}
# The family of fixtures that each model of a set is from.
SETS = {
    "survey": dict.fromkeys(architectures.NAMES, "architectures"),
    "drawn": {name: "drawn" for name in drawn.NAMES if name not in drawn.HELD_OUT},
    "held-out": dict.fromkeys(drawn.HELD_OUT, "drawn"),
    "blockers": {name: "blockers" if name in blockers.NAMES else "zoo" for name in blockers.BACKENDS},
    "operators": dict.fromkeys(operators.NAMES, "operators"),
}
_USUAL_SETS = ("survey", "drawn", "blockers")
_CASES_A_CHILD = 16  # a converter's first program is its slowest


class Pair(NamedTuple):
    backend: str
    set: str
    name: str

    @property
    def fixture(self):
        return self.name, SETS[self.set][self.name]

    @property
    def lowered_path(self):
        return results.FOLDER / self.backend / self.set / f"{self.name}.pt2"

    @property
    def log_path(self):
        return self.lowered_path.with_suffix(".txt")


class Options(NamedTuple):
    stock: bool = False  # judge the export as it is
    lower_only: bool = False
    cached_only: bool = False  # start no back end, and leave out the pairs that have no verdict
    fresh: bool = False
    debug: bool = False
    seconds: int = 300


class Case(NamedTuple):
    """A file to judge. It takes the model's inputs at the positions `kept`, and those at `paired` as real pairs."""

    file: str = ""
    kept: list[int] | None = None  # None for all
    paired: list[int] | tuple[()] = ()
    note: str = ""
    failure: str = ""  # a verdict, if there is no file


def select_pairs(backends, sets, names=()):
    """A blocker goes to the back ends that it names. Asked for by name without any of those, it goes to the others."""
    return [
        Pair(backend, group, name)
        for backend in backends
        for group in sets
        for name in SETS[group]
        if not names or name in names
        if group != "blockers"
        or backend in blockers.BACKENDS[name]
        or (names and not set(backends) & set(blockers.BACKENDS[name]))
    ]


@cache
def describe_versions(backend):
    return ", ".join(f"{package} {version(package)}" for package in PACKAGES[backend])


@cache
def _digest_tool():
    files = sorted(Path(lowering.__file__).parent.rglob("*.*"))
    return results.digest(version("torch"), *(file for file in files if file.suffix in (".py", ".toml", ".txt")))


def lower(pair, options):
    """The `Case` for what `run --target` makes of a pair's model."""
    source = fixtures.path(*pair.fixture)
    key = results.digest(_digest_tool(), pair.backend, source)
    if not (options.fresh or options.debug) and (known := results.read(key)):
        return Case(*known)
    draft = results.draft_of(pair.lowered_path)
    outcome = job.attempt(job.Job(source, draft, target=reading.find(pair.backend)), lambda stage: None)
    if failure := outcome.failure:
        if options.debug:
            print(failure.traceback, file=sys.stderr, flush=True)
        reasons = [f"{group[0].reason} (x{len(group)})" for group in by_reason(failure.problems)]
        case = Case(failure=" ".join(f"unlowered {'; '.join(reasons) or failure.message}".split()))
        pair.lowered_path.unlink(missing_ok=True)
        pair.log_path.write_text(f"{failure.text}\n")
    else:
        case = _keep(draft, pair, outcome.report)
        if not outcome.report.passes:  # the same program, so stock's verdict is ours
            case = case._replace(file=str(source))
        pair.log_path.write_text("".join(f"{step.name}: {step.changes.summary}\n" for step in outcome.report.passes))
    results.write(key, case)
    return case


def _keep(draft, pair, report):
    """The file is named by its contents, so that no other process replaces it while it is judged."""
    file = results.FOLDER / "files" / f"{results.digest(draft)}.pt2"
    file.parent.mkdir(exist_ok=True)
    draft.replace(file)
    draft.symlink_to(file)
    draft.replace(pair.lowered_path)
    before, after = list(report.before.inputs), report.after.inputs
    kept = [before.index(name) for name in after]
    paired = [position for position in kept if after[before[position]] != report.before.inputs[before[position]]]
    passes = " ".join(step.name for step in report.passes) or "no pass"
    return Case(str(file), kept, paired, f"{report.before.nodes} -> {report.after.nodes} nodes by {passes}")


def _verdict_key(pair, case):
    judge = Path(stock.__file__), version("torch"), describe_versions(pair.backend)
    return results.digest(*judge, Path(case.file), fixtures.path(*pair.fixture).with_suffix(".ref.pt"))


def _describe_with_traceback(error):
    traceback.print_exception(error)
    sys.stderr.flush()
    return stock.cause(error)


def _attempt(run, pair, case, options):
    """On the last reference: other values than the export's, and other sizes if they are dynamic."""
    reference = fixtures.references(*pair.fixture)[-1]
    args = [stock.as_real(x) if position in case.paired else x for position, x in enumerate(reference["args"])]
    args = args if case.kept is None else [args[position] for position in case.kept]
    describe = _describe_with_traceback if options.debug else stock.cause
    tolerance = 2e-3 if reference.get("is_defined", True) else None
    return stock.attempt(run, case.file, args, reference["outputs"], describe, tolerance)


def _print_line(pair, verdict, note):
    word, _, cause = verdict.partition(" ")
    print(f"{pair.backend:10} {pair.name:30} {word:9} [{note}] {cause}".replace("[] ", "").rstrip(), flush=True)


def _judge(backend, cases, options):
    """A child takes several cases in turn. If it ends early, the case that it was at is to blame."""
    run, keys = stock.prepare(backend), {pair: _verdict_key(pair, case) for pair, case in cases.items()}

    def attempt_each(pairs):
        for pair in pairs:
            signal.alarm(options.seconds)
            results.write(keys[pair], _attempt(run, pair, cases[pair], options))
        return "done"

    for key in keys.values():
        results.write(key, None)
    waiting = list(cases)
    while waiting:
        ending = stock.verdict(partial(attempt_each, waiting[:_CASES_A_CHILD]), quiet=not options.debug)
        if ending != "done":
            results.write(next(keys[pair] for pair in waiting if not results.read(keys[pair])), ending)
        while waiting and (verdict := results.read(keys[waiting[0]])):
            _print_line(waiting[0], verdict, cases[waiting.pop(0)].note)


def _needs_judging(known, options):
    """A pair may have been slow because the machine was busy."""
    return not options.cached_only and (options.fresh or options.debug or known in (None, "slow"))


def _judge_in_child(backend, cases, options):
    """Back ends do not meet in one process, nor do the ops that the judge registers reach the next lowering."""
    child = multiprocessing.get_context("fork").Process(target=_judge, args=(backend, cases, options))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError(f"the judge for {backend} ended with status {child.exitcode}")


def _build_fixtures(pairs):
    """In a child, so that the lowering goes without the model libraries and their ops, as the command does."""
    if missing := {pair.fixture for pair in pairs if not fixtures.is_built(*pair.fixture)}:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.starmap(fixtures.path, sorted(missing))


def measure(pairs, options):
    """Print a line for each pair, and return the verdicts by pair."""
    torch.set_num_threads(1)
    if options.cached_only:
        pairs = [pair for pair in pairs if fixtures.is_built(*pair.fixture)]
        pairs = [pair for pair in pairs if options.stock or pair.log_path.exists()]  # no other can have a verdict
    _build_fixtures(pairs)
    verdicts = {}
    for backend in dict.fromkeys(pair.backend for pair in pairs):
        pending = {}
        for pair in (pair for pair in pairs if pair.backend == backend):
            case = Case(str(fixtures.path(*pair.fixture)), note="stock") if options.stock else lower(pair, options)
            if case.failure or options.lower_only:
                verdicts[pair] = case.failure or "lowered"
            elif _needs_judging(known := results.read(_verdict_key(pair, case)), options):
                pending[pair] = case
            elif known:
                verdicts[pair] = known
            if pair in verdicts:
                _print_line(pair, verdicts[pair], case.note)
        if pending:
            _judge_in_child(backend, pending, options)
            verdicts |= {pair: results.read(_verdict_key(pair, case)) for pair, case in pending.items()}
    return {pair: verdicts[pair] for pair in pairs if pair in verdicts}


def _parse_arguments():
    """`--backend` and `--set` take several words, so names may stand among them."""
    parser = argparse.ArgumentParser("python -m surveys.models", None, __doc__, None, [], argparse.RawTextHelpFormatter)
    words = dict(nargs="+", action="extend", default=[])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all of the sets")
    parser.add_argument("--backend", **words, metavar="B", help=f"of {', '.join(PACKAGES)}; default: all")
    parser.add_argument("--set", **words, metavar="S", help=f"of {', '.join(SETS)}; default: {', '.join(_USUAL_SETS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stock", action="store_true", help="judge each export as it is")
    mode.add_argument("--lower-only", action="store_true", help="start no back end")
    parser.add_argument("--fresh", action="store_true", help="use no result that was kept")
    parser.add_argument("--debug", action="store_true", help="the same, and show tracebacks and the back end's output")
    parser.add_argument("--seconds", type=int, default=300, help="the time limit of a pair; default: 300")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth case of each back end")
    given = parser.parse_args()
    backends = [word for word in given.backend if word in PACKAGES] or list(PACKAGES)
    sets = [word for word in given.set if word in SETS] or _USUAL_SETS
    names = given.names + [word for word in given.backend + given.set if word not in (*PACKAGES, *SETS)]
    known = [name for group in sets for name in SETS[group]]
    for name in set(names) - set(known):
        parser.error(f"{name} is not in {', '.join(sets)}. {suggestion(name, [*known, *PACKAGES, *SETS])}")
    options = Options(given.stock, given.lower_only, fresh=given.fresh, debug=given.debug, seconds=given.seconds)
    return [pair for backend in backends for pair in select_pairs([backend], sets, names)[:: given.every]], options


def main():
    pairs, options = _parse_arguments()
    if not options.debug:
        warnings.simplefilter("ignore")
    verdicts = measure(pairs, options)
    good = "lowered" if options.lower_only else "ok"
    for backend in dict.fromkeys(pair.backend for pair in pairs):
        found = [verdict for pair, verdict in verdicts.items() if pair.backend == backend]
        print(f"{backend}: {found.count(good)} of {len(found)} {good}")
    return int(set(verdicts.values()) != {good})


if __name__ == "__main__":
    sys.exit(main())
