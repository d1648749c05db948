"""Judge the catalogue's rules by eager PyTorch. What they give goes through stock save and load."""

import random
from functools import cache

import torch
from torch.utils import _pytree as pytree

import lowering
from tests.passes.complex.opinfo import Calls
from tests.programs import Function


def legalized(model, args, options, *, dynamic=None):
    """The `ExportedProgram` of a module or function after `legalize:OPTIONS`."""
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    if dynamic and module is not model:
        dynamic = (tuple(dynamic),)
    return lowering.lower(torch.export.export(module, _copy(args), dynamic_shapes=dynamic), f"legalize:{options}")


def ops_in(program):
    """The overloads that an `ExportedProgram` calls, and their packets."""
    names = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    return names | {name.rpartition(".")[0] for name in names}


def check_rule(model, *calls, without, dynamic=None, rtol=1e-4, atol=1e-5):
    """`without` is ops joined by +, of which the model calls some. Each call is a tuple of args."""
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    shapes = (tuple(dynamic),) if dynamic and module is not model else dynamic
    original = torch.export.export(module, _copy(calls[0]), dynamic_shapes=shapes)
    program = lowering.lower(original, f"legalize:without={without}")
    assert ops_in(original) & set(without.split("+")), f"the model calls only {sorted(ops_in(original))}"
    assert not ops_in(program) & set(without.split("+"))
    lowered = program.module()
    with torch.no_grad():
        for args in calls:
            got, wanted = (pytree.tree_leaves(run(*_copy(args))) for run in (lowered, module))
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    return program


def check_opinfo(name, *, without, dtype=torch.float32, count=8, where=lambda sample: True, **tolerances):
    """`check_rule` on a seeded draw of an OpInfo's samples, all in one program. `name` is its `full_name`."""
    info = _opinfos()[name]
    torch.manual_seed(0)
    samples = list(filter(where, info.sample_inputs("cpu", dtype)))
    calls = Calls(info, random.Random(0).sample(samples, min(count, len(samples))))
    return check_rule(calls, calls.inputs(), without=without, **tolerances)


@cache
def _opinfos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def _copy(args):
    return tuple(pytree.tree_map_only(torch.Tensor, torch.clone, tuple(args)))
