"""A verdict for each of many small cases on a back end.

A conversion costs far more to start than to extend, so cases share a program, each with its own inputs, outputs and
module path. A program that fails is tried again without the cases that are to blame, or in halves. Only a stock
conversion that ran to its end makes a case `ok`.
"""

from __future__ import annotations

import gc
import io
import logging
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from surveys import blame, stock

MOST_CASES = 48
SECONDS = 240  # for one program
Lower = Callable[[ExportedProgram], ExportedProgram]


class Verdict(NamedTuple):
    kind: Literal["ok", "wrong", "refused", "crashed", "slow"]
    cause: str = ""


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    module: torch.nn.Module  # it takes tensors, and is traced again for each program that it is a part of
    args: tuple[torch.Tensor, ...]
    outputs: list[torch.Tensor]
    tolerance: float | None = 2e-3  # None where only shapes are defined, as for random numbers
    example: tuple[torch.Tensor, ...] | None = None  # to export on; a size that differs from that in `args` is dynamic

    @classmethod
    def of(cls, name: str, module: torch.nn.Module, args: Sequence[torch.Tensor], **options: Any) -> Case:
        """With eager PyTorch's results as the right ones."""
        with torch.no_grad():
            return cls(name, module, tuple(args), _tensors_in(module(*(arg.clone() for arg in args))), **options)

    @classmethod
    def of_program(cls, name: str, program: ExportedProgram, lower: Lower | None = None, **options: Any) -> Case:
        """The program after `lower`, held against its own results from before. What `lower` raises is passed on."""
        args, _ = program.example_inputs
        outputs = cls.of(name, program.module(check_guards=False), args).outputs
        return cls(name, (lower(program) if lower else program).module(check_guards=False), args, outputs, **options)


class _Batch(torch.nn.Module):
    """The first input and output are its own, since no converter expects a program without any."""

    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        self.training = False
        self.counts = [len(case.args) for case in cases]
        for number, case in enumerate(cases):
            self.add_module(f"case{number}", case.module)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rest = iter(tensors[1:])
        results = [getattr(self, f"case{at}")(*islice(rest, count)) for at, count in enumerate(self.counts)]
        return (tensors[0].neg(), *_tensors_in(results))


def _tensors_in(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _inputs(groups: Iterator[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    return (torch.ones(2), *(tensor.clone() for group in groups for tensor in group))


def export(cases: Sequence[Case]) -> ExportedProgram:
    """One program, in which case N is the module `caseN`."""
    args, example = _inputs(case.args for case in cases), _inputs(case.example or case.args for case in cases)
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC(max=64) for axis in range(arg.ndim) if arg.shape[axis] != other.shape[axis]}
        for arg, other in zip(args, example, strict=True)
    )
    return torch.export.export(_Batch(cases), example, dynamic_shapes=(dynamic,) if any(dynamic) else None)


def _through_a_file(program: ExportedProgram) -> ExportedProgram:
    """A converter refuses more of a loaded program, whose fake tensors have no fallback to real kernels."""
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


class _Outcome(NamedTuple):
    """Of one program, by the cases' places in it."""

    verdicts: dict[int, Verdict]
    failure: Verdict | None = None
    suspects: frozenset[int] = frozenset()


def _compare(case: Case, got: list[Any]) -> Verdict:
    try:
        stock.compare(got, case.outputs, case.tolerance)
    except Exception as error:
        return Verdict("wrong", blame.cause(error))
    return Verdict("ok")


def _check_kinds(case: Case, are_integers: list[bool]) -> Verdict:
    """Core ML gives floats for some ops on integers, and the next op may not take them."""
    pairs = zip(case.outputs, are_integers, strict=True)
    if any(output.dtype in (torch.int32, torch.int64) and not is_integer for output, is_integer in pairs):
        return Verdict("wrong", "it gives floats for integers")
    return Verdict("ok")


def _attempt(run: Callable[..., Any], cases: Sequence[Case], witness: blame.Witness) -> _Outcome:
    args, counts = _inputs(case.args for case in cases), [len(case.outputs) for case in cases]
    try:
        with witness:
            got = run(_through_a_file(export(cases)), args)
    except Exception as error:
        guilty, suspects = witness.accuse(error, args, counts)
        verdicts = {at: Verdict("refused", cause) for at, cause in guilty.items()}
        return _Outcome(verdicts, Verdict("refused", witness.explain(error)), frozenset(suspects))
    leaves, judge = pytree.tree_leaves(got)[1:], _check_kinds if isinstance(got, stock.Converted) else _compare
    if len(leaves) != sum(counts):
        return _Outcome({}, Verdict("wrong", f"{len(leaves)} outputs for {sum(counts)}"))
    rest = iter(leaves)
    return _Outcome({at: judge(case, list(islice(rest, counts[at]))) for at, case in enumerate(cases)})


class Judge:
    """Imports a back end once. It converts in a forked child, which serves until it crashes or takes too long."""

    def __init__(self, backend: str) -> None:
        self.programs = 0  # how many were tried
        self._backend, self._run = backend, stock.RUNNERS[backend]()
        self._child: multiprocessing.process.BaseProcess | None = None
        torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),)).run_decompositions()  # fill caches to inherit

    def verdicts(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Verdict]]:
        """In any order. Cases that are likely to fail alike are best kept apart."""
        size, done = MOST_CASES // 2, 0
        try:
            while group := list(range(done, min(done + size, len(cases)))):
                before, done = self.programs, done + size
                yield from self._settle(cases, group)
                tries = self.programs - before
                size = min(MOST_CASES, size * 3 // 2) if tries <= 2 else max(8, size * 2 // 3) if tries > 4 else size
        finally:
            self._stop()

    def _settle(self, cases: Sequence[Case], group: list[int]) -> Iterator[tuple[Case, Verdict]]:
        verdicts, failure, suspects = self._ask(cases, group)
        if failure and len(group) == 1:
            verdicts = verdicts or {0: failure}
        yield from ((cases[group[at]], verdict) for at, verdict in verdicts.items() if at < len(group))
        rest = [at for at in range(len(group)) if at not in verdicts]
        first = [at for at in rest if at in suspects]
        if len(rest) == len(group) and len(first) in (0, len(rest)):
            yield from self._bisect(cases, group)
            return
        for part in filter(None, (first, [at for at in rest if at not in first])):
            yield from self._settle(cases, [group[at] for at in part])

    def _bisect(self, cases: Sequence[Case], group: list[int]) -> Iterator[tuple[Case, Verdict]]:
        """The group fails. If its first half does not, the second need not be tried whole."""
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        found = list(self._settle(cases, first))
        yield from found
        fails = len(second) > 1 and all(verdict.kind in ("ok", "wrong") for _, verdict in found)
        yield from (self._bisect if fails else self._settle)(cases, second)

    def _ask(self, cases: Sequence[Case], group: list[int]) -> _Outcome:
        self.programs += 1
        if self._child is None:
            self._pipe, far_end = multiprocessing.Pipe()
            self._log = tempfile.TemporaryFile(buffering=0)
            self._child = multiprocessing.get_context("fork").Process(target=self._serve, args=(cases, far_end))
            self._child.start()
            far_end.close()
        self._pipe.send(group)
        try:
            if self._pipe.poll(SECONDS):
                outcome: _Outcome = self._pipe.recv()
                return outcome
            failure = Verdict("slow")
        except (EOFError, ConnectionError):
            failure = Verdict("crashed", " ".join(blame.read_log(self._log).split())[-260:])
        self._stop()
        return _Outcome({}, failure)

    def _serve(self, cases: Sequence[Case], pipe: Connection) -> None:
        self._pipe.close()
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        torch.set_num_threads(1)
        gc.freeze()
        gc.set_threshold(200_000)
        witness = blame.Witness(self._backend, self._log)
        while True:
            pipe.send(_attempt(self._run, [cases[at] for at in pipe.recv()], witness))

    def _stop(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._log.close()
            self._child = None
