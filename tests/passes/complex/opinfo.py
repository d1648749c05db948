"""Judge the pass by PyTorch's own OpInfo suite.

`python -m tests.passes.complex.opinfo` runs every complex64 entry and writes docs/complex-coverage.md. With names,
it runs those and prints what happened.
"""

import copy
import logging
import multiprocessing
import random
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from functools import cache
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import lowering

SAMPLES = 8
PAGE = Path(__file__).parents[3] / "docs" / "complex-coverage.md"
LOWERED, REFUSED, WRONG, NOT_EXPORTED = "lowered", "refused", "wrong", "not exported"


@cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if torch.complex64 in op.supported_dtypes("cpu")}


class Calls(torch.nn.Module):
    """One call of the op for each sample. The samples' tensors are the inputs."""

    def __init__(self, op, samples):
        super().__init__()
        self.call = op.get_op()
        self.leaves, self.spec = pytree.tree_flatten([(sample.input, sample.args, sample.kwargs) for sample in samples])
        self.places = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def inputs(self):
        return tuple(copy.deepcopy(self.leaves[at].resolve_conj().resolve_neg()) for at in self.places)

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        calls = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.leaves)], self.spec)
        return pytree.tree_leaves([self.call(first, *args, **kwargs) for first, args, kwargs in calls])


def pairs(items):
    return [torch.view_as_real(x.resolve_conj()) if torch.is_tensor(x) and x.is_complex() else x for x in items]


def run(path, inputs):
    program = torch.export.load(path)
    torch.manual_seed(0)
    return program, program.module()(*inputs)


def export(op, samples, path):
    """The calls and their results, if stock PyTorch can export, save, load and run them."""
    try:
        calls = Calls(op, samples)
        torch.export.save(torch.export.export(calls, calls.inputs()), path)
        return calls, run(path, calls.inputs())[1]
    except Exception:
        return None


def judge(name):
    """The verdict on one entry, and a line that explains it."""
    op = entries()[name]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        source, lowered = Path(folder, "in.pt2"), Path(folder, "out.pt2")
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", torch.complex64))
        samples = random.Random(0).sample(samples, min(SAMPLES, len(samples)))
        exported = samples and export(op, samples, source)
        if not exported:
            samples = [sample for sample in samples if export(op, [sample], source)]
            exported = samples and export(op, samples, source)
        if not exported:
            return NOT_EXPORTED, ""
        calls, expected = exported
        try:
            lowering.save(lowering.lower(source, "complex"), lowered)
        except lowering.CannotLower as error:
            return REFUSED, error.problems[0].reason if error.problems else error.message
        except Exception:
            return WRONG, traceback.format_exc()
        try:
            program, actual = run(lowered, pairs(calls.inputs()))
            recorded = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
            assert not any(torch.is_tensor(value) and value.is_complex() for value in recorded), (
                "a complex value is left"
            )
            compare(actual, expected, undefined=op.has_nondeterministic_output or "empty" in name)
        except Exception:
            return WRONG, traceback.format_exc(limit=-2)
    return LOWERED, ""


def compare(actual, expected, *, undefined):
    """Each element within 1e-4 of its own modulus, plus 1e-5 of the largest: a part may cancel to nothing."""
    for got, wanted in zip(actual, expected, strict=True):
        if not torch.is_tensor(wanted):
            assert got == wanted
            continue
        (as_pairs,) = pairs([wanted])
        assert (got.dtype, got.shape) == (as_pairs.dtype, as_pairs.shape)
        if undefined:
            continue
        if not as_pairs.is_floating_point():
            assert torch.equal(got, wanted)
            continue
        if wanted.is_complex():
            got, wanted = torch.view_as_complex(got.double().contiguous()), wanted.to(torch.complex128)
        finite = wanted.isfinite()
        assert torch.equal(got.isfinite(), finite), f"{got} is not finite where {wanted} is"
        largest = wanted[finite].abs().max().item() if finite.any() else 0
        torch.testing.assert_close(got[finite], wanted[finite], rtol=1e-4, atol=1e-5 * largest)


def main(names):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    chosen = names or list(entries())
    verdicts = {}
    with multiprocessing.get_context("fork").Pool(1 if names else None) as pool:
        for name, verdict in zip(chosen, pool.imap(judge, chosen), strict=True):
            verdicts[name] = verdict
            if names or verdict[0] != LOWERED:
                print(f"{name}: {verdict[0]} {verdict[1]}", flush=True)
    if not names:
        PAGE.write_text(page(verdicts))
    return any(verdict == WRONG for verdict, _ in verdicts.values())


def page(verdicts):
    def named(kind):
        return sorted(name for name, (verdict, _) in verdicts.items() if verdict == kind)

    def listed(kind):
        return textwrap.fill(", ".join(f"`{name}`" for name in named(kind)), 116)

    total = len(verdicts) - len(named(NOT_EXPORTED))
    counts = "\n".join(
        f"| {kind} | {len(named(kind))} | {len(named(kind)) / total:.1%} |" for kind in (LOWERED, REFUSED, WRONG)
    )
    refusals = "\n".join(f"| `{name}` | {verdicts[name][1]} |" for name in named(REFUSED))
    return f"""# What `complex` covers

`make coverage` writes this page, here with torch {torch.__version__.partition("+")[0]}. It takes each of the \
{len(verdicts)} entries of PyTorch's OpInfo suite
that accepts complex64, and exports up to {SAMPLES} of its samples, drawn with a fixed seed. Stock PyTorch can export,
save, load and run {total} of them. An entry counts as lowered if the output holds no complex value, and stock PyTorch
gives the original's results from it on every sample: each element within 1e-4 of its modulus plus 1e-5 of the
tensor's largest. For ops whose contents are undefined, such as `empty`, only shapes and dtypes are compared.

| Verdict | Entries | Share |
|---|---|---|
{counts}

## Refused

| Entry | Reason |
|---|---|
{refusals}

## Lowered

{listed(LOWERED)}

## Not exported by stock PyTorch

{listed(NOT_EXPORTED)}
"""


def published():
    """The verdicts on the page. An entry that was wrong is in none of its lists."""
    _, *lists = PAGE.read_text().split("\n## ")
    kinds = zip((REFUSED, LOWERED, NOT_EXPORTED), lists, strict=True)
    return {name: kind for kind, text in kinds for name in re.findall(r"`(\S+?)`", text)}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
