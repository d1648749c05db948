import torch

import lowering
from tests.judge import as_pairs, judge_module
from tests.programs import Function, export, lower


def z(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def values(path):
    return [value for graph in lowering.load(path).graph.graphs() for value in graph.values() if value.is_tensor]


def complex_ops(path):
    nodes = lowering.load(path).graph.walk()
    return [node.packet for node in nodes if any(value.is_complex for value in (*node.operands, *node.results))]


def assert_real(path):
    assert not [value for value in values(path) if value.is_complex]


def check(folder, model, *calls, spec="complex", dynamic=None, decompose=False, **tolerances):
    """Export on the first call, lower, and have stock PyTorch judge every call. Returns the report."""
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    sample = [arg.clone() if torch.is_tensor(arg) else arg for arg in calls[0]]
    source = export(module, sample, folder / "in.pt2", dynamic=dynamic, decompose=decompose)
    report = lower(source, folder / "out.pt2", spec)
    if spec == "complex":
        assert_real(folder / "out.pt2")
    convert = (lambda tree: tree) if "io=keep" in spec else as_pairs
    judge_module(folder / "out.pt2", module, *calls, convert=convert, **({"atol": 1e-5, "rtol": 1e-5} | tolerances))
    return report
