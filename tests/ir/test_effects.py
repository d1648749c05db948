"""`ir/effects.py` tells an op's effects from its name. Here the operator registry is the judge."""

import importlib
from functools import cache

import pytest
import torch

from lowering.ir.graph import Argument, Graph, values_in
from lowering.ir.ops import effects
from lowering.ir.types import DType, TensorType

VECTOR = TensorType.dense(DType.float32, (2,))
NAMESPACES = ("aten::", "prims::", "quantized_decomposed::", "torchao::")


@cache
def calls():
    """A node for each registered op, with every argument given and every switch on."""
    for module in ("torch.ao.quantization.fx._decomposed", "torchao"):
        importlib.import_module(module)
    graph, found = Graph(), []

    def example(formal):
        kind = str(formal.type)
        if "Tensor" not in kind:
            return True if "bool" in kind else 0.5
        value = graph.new_value(formal.name, VECTOR)
        return (value,) if "List" in kind else value

    names = (it for it in torch._C._dispatch_get_all_op_names() if it.startswith(NAMESPACES))
    for name in sorted(it for it in names if "::_test_" not in it):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        arguments = [Argument(it.name, example(it), it.kwarg_only) for it in op._schema.arguments]
        found.append((op, graph.add(str(op), arguments, [VECTOR] * len(op._schema.returns))))
    assert len(found) > 3000
    return found


def operands(op, node, holds):
    formals = (it for it in op._schema.arguments if it.alias_info and holds(it.alias_info))
    return {value for formal in formals for value in values_in(node.arg(formal.name))}


def written(op, node):
    if op is torch.ops.prims.as_strided.default:  # a view, whose schema is mistaken
        return set()
    return operands(op, node, lambda alias: alias.is_write)


def test_every_operand_that_a_schema_writes_is_taken_as_written():
    assert [str(op) for op, node in calls() if not written(op, node) <= set(effects.written_by(node))] == []


def test_an_op_that_writes_nothing_is_not_taken_to():
    # These update their running statistics, though their schemas do not say so.
    undeclared = ("batch_norm", "instance_norm", "moving_avg_obs")
    wrong = [str(op) for op, node in calls() if effects.written_by(node) and not op._schema.is_mutable]
    assert [name for name in wrong if not any(word in name for word in undeclared)] == []


def test_every_operand_that_a_result_may_alias_is_taken_as_aliased():
    def aliased(op, node):
        return operands(op, node, lambda alias: any(it.alias_info for it in op._schema.returns) and not alias.is_write)

    assert [str(op) for op, node in calls() if not aliased(op, node) <= set(effects.aliased_by(node))] == []


def test_every_op_that_draws_random_numbers_is_random():
    seeded = [(op, node) for op, node in calls() if torch.Tag.nondeterministic_seeded in op.tags]
    assert [str(op) for op, node in seeded if not effects.is_random(node)] == []


def test_a_composite_op_that_hands_back_its_operand_is_taken_as_aliased():
    """Schemas do not say this, so each op that needs nothing but tensors is called."""
    missed = []
    for op, node in calls():
        required = [it for it in op._schema.arguments if not it.has_default_value()]
        kinds = [str(it.type) for it in required]
        if not op._can_decompose() or op._schema.is_mutable or not kinds or op.namespace != "aten":
            continue
        if not set(kinds) <= {"Tensor", "List[Tensor]"} or any(it.kwarg_only for it in required):
            continue
        for shape in ((), (2,), (2, 2)):
            given = [torch.ones(shape) for _ in kinds]
            try:
                result = op(*(it if kind == "Tensor" else [it] for it, kind in zip(given, kinds, strict=True)))
            except (RuntimeError, IndexError, ValueError):
                continue
            results = [it for it in torch.utils._pytree.tree_leaves(result) if isinstance(it, torch.Tensor)]
            for formal, tensor in zip(required, given, strict=True):
                shares = any(torch._C._is_alias_of(tensor, it) for it in results)
                if shares and values_in(node.arg(formal.name))[0] not in effects.aliased_by(node):
                    missed.append(f"{op} {formal.name}")
    assert sorted(set(missed)) == []


@pytest.mark.parametrize("op", ["aten.dropout.default", "aten.scaled_dot_product_attention.default"])
def test_dropout_that_is_off_is_not_random(op):
    graph = Graph()
    arguments = {"input": graph.new_value("x", VECTOR)} | ({"p": 0.1, "train": False} if "dropout" in op else {})
    assert not effects.is_random(graph.add(op, arguments, VECTOR))
