"""`ir/ops` knows ops without torch. Here the operator registry is the judge."""

import subprocess
import sys
from functools import cache

import pytest
import torch

from lowering.ir import ops
from lowering.ir.graph import Argument, Graph, values_in
from lowering.ir.ops import effects, families, schemas
from lowering.ir.ops.lookup import RuleTable
from lowering.ir.types import DType, MemoryFormat, TensorType
from tests.ir import op_table

aten = torch.ops.aten
VECTOR = TensorType.dense(DType.float32, (2,))
HEADING, *LINES = schemas.TABLE.read_text().splitlines()
# Releases of torch or torchao other than the table's have these.
OF_OTHER_RELEASES = {"torchao.quantize_affine_float8.default", "torchao.dequantize_affine_float8.default"}
FAMILIES = [name for name, family in vars(families).items() if isinstance(family, frozenset)]

same_release = pytest.mark.skipif(op_table.heading() != HEADING, reason="the table is of another release of PyTorch")


@cache
def calls():
    """A node for each registered op, with every argument given and every switch on."""
    graph, found = Graph(), []

    def example(formal):
        kind = str(formal.type)
        if "Tensor" not in kind:
            return True if "bool" in kind else 0.5
        value = graph.new_value(formal.name, VECTOR)
        return (value,) if "List" in kind else value

    for op in op_table.registered_ops():
        arguments = [Argument(formal.name, example(formal), formal.kwarg_only) for formal in op._schema.arguments]
        found.append((op, graph.add(str(op), arguments, [VECTOR] * len(op._schema.returns))))
    assert len(found) > 3000
    return found


def call(op, *names, keywords=()):
    graph = Graph()
    arguments = [Argument(name, graph.new_value(name, VECTOR), name in keywords) for name in (*names, *keywords)]
    return graph.add(op, arguments, VECTOR)


@same_release
def test_the_table_is_what_the_registry_gives():
    """To bring it up to date: python -m tests.ir.op_table"""
    listed = set(LINES)
    # Back ends that other tests import add ops to the quantization namespaces.
    spelt = {op_table.spell_op(op) for op, _ in calls() if op.namespace in ("aten", "prims") or ops.schema(str(op))}
    assert sorted(listed ^ spelt) == []
    assert sorted(listed) == LINES


@same_release
def test_each_schema_is_read_as_torch_has_it():
    for op, _ in calls():
        if (schema := ops.schema(str(op))) is None:
            continue
        assert list(schema.parameters) == [formal.name for formal in op._schema.arguments], op
        assert (len(schema.returns), schema.is_mutable) == (len(op._schema.returns), op._schema.is_mutable), op
        assert ("pointwise" in schema.tags) == (torch.Tag.pointwise in op.tags), op
        for parameter, formal in zip(schema.parameters.values(), op._schema.arguments, strict=True):
            assert (parameter.is_keyword_only, parameter.has_default) == (formal.kwarg_only, formal.has_default_value())
            if not isinstance(parameter.default, DType | MemoryFormat):
                default = formal.default_value
                assert parameter.default == (tuple(default) if isinstance(default, list) else default), op


@same_release
def test_core_ops_are_those_with_the_tag():
    tagged = {str(op) for op, _ in calls() if torch.Tag.core in op.tags}
    besides = {str(op) for op, _ in calls() if ops.is_core(str(op))} ^ tagged
    unexplained = [op for op in besides if "_copy." not in op and not op.startswith(families.CHECK_PREFIXES)]
    assert unexplained == []
    assert ops.is_core("aten.permute_copy.default") and ops.is_core("_operator.add")
    assert not any(map(ops.is_core, ["aten.t_copy.default", "aten.newer.default", "mylib.add.Tensor"]))


def test_the_table_is_read_without_torch():
    code = "import sys; from lowering.ir.ops import effects, lookup; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=schemas.TABLE.parents[3]).returncode == 0


@pytest.mark.parametrize(
    ("op", "name", "default"),
    [
        ("aten.cat.default", "dim", 0),
        ("aten.conv2d.default", "stride", (1, 1)),
        ("aten.conv2d.default", "bias", None),
        ("aten.gelu.default", "approximate", "none"),
        ("aten.randint.default", "dtype", DType.int64),
        ("aten.contiguous.default", "memory_format", MemoryFormat.contiguous_format),
    ],
)
def test_an_argument_that_is_left_out_has_the_default_of_its_schema(op, name, default):
    found = call(op, next(iter(ops.schema(op).parameters))).arg(name)
    assert found == default and type(found) is type(default)


def test_a_default_that_the_caller_gives_comes_before_the_schema():
    assert call("aten.cat.default", "tensors").arg("dim", None) is None


@pytest.mark.parametrize(
    ("op", "given", "name"),
    [
        ("aten.select.int", "self", "dim"),
        ("aten.cat.default", "tensors", "axis"),
        ("aten.cat.default", "", "dim"),
        ("aten.newer.default", "self", "dim"),
    ],
)
def test_no_default_is_guessed(op, given, name):
    with pytest.raises(KeyError, match=f"has no argument {name}"):
        call(op, given).arg(name)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_names_ops_of_the_table(name):
    family = getattr(families, name) - OF_OTHER_RELEASES
    assert family and [op for op in family if not ops.schema(op) and not ops.overloads(op)] == []


def test_only_a_view_has_a_copy_form():
    given = families.aten("slice index to reshape")
    assert families.with_copies(given) - given == {"aten.slice_copy"}


def test_functional_overloads_leave_out_those_that_write():
    assert families.functional_overloads(families.aten("cat")) == {"aten.cat.default"}


@same_release
def test_the_family_of_transforms_is_what_is_taken_as_one():
    assert {node.packet for _, node in calls() if effects.is_transform(node)} == families.TRANSFORMS


@pytest.mark.parametrize(
    "op", ["aten.add", "aten.add.Tensor", "torch.ops.aten.add", "aten::add", aten.add, aten.add.Tensor, {"aten.add"}]
)
def test_a_rule_is_found_however_its_op_was_named(op):
    table = RuleTable("test")
    table.add("rule", op)
    assert (table.find("aten.add.Tensor"), table.find(aten.add.Tensor)) == ("rule", "rule")
    assert (table.find("aten.add_.Tensor"), table.find_all("aten.mul.Tensor")) == (None, [])


def test_the_rules_of_an_overload_come_before_those_of_its_packet():
    table = RuleTable("test", several=True)
    for rule, op in [("a", aten.add), ("b", aten.add.Tensor), ("c", aten.add), ("d", aten.add.Tensor)]:
        table.add(rule, op)
    assert table.find_all("aten.add.Tensor") == ["b", "d", "a", "c"]
    assert (table.find("aten.add.Tensor"), table.find("aten.add.Scalar")) == ("b", "a")


@pytest.mark.parametrize(
    ("op", "message"), [("aten::mul", "aten.mul already has a test rule"), ("mul", "not for 'mul'")]
)
def test_a_second_rule_or_a_bad_name_is_refused_and_adds_nothing(op, message):
    table = RuleTable("test")
    table.add("first", aten.mul)
    with pytest.raises(ValueError, match=message):
        table.add("second", aten.add, op)
    assert (table.find("aten.add.Tensor"), table.find("aten.mul.Tensor")) == (None, "first")


@pytest.mark.parametrize(
    ("node", "positions"),
    [
        (call("aten.newer_.default", "self", "other"), [0]),
        (call("aten.newer.out", "self", keywords=["out"]), [1]),
        (call("aten.newer.default", "self"), []),
        (call("aten.add.Tensor", "self", "other", keywords=["newer"]), [2]),
        (call("aten.add.Tensor", "self", keywords=["other"]), []),
        (call("aten.add_.Tensor", "", ""), [0]),
        (call("mylib.rotate.default", "x", "y"), [0, 1]),
    ],
    ids=repr,
)
def test_what_the_table_lacks_is_judged_by_its_name_or_position(node, positions):
    assert effects.written_by(node) == [node.operands[position] for position in positions]


def test_an_overload_that_the_table_lacks_is_random_like_its_packet():
    assert effects.is_random(call("aten.rand.newer")) and not effects.is_random(call("aten.ones.newer"))


def operands(op, node, holds):
    formals = (formal for formal in op._schema.arguments if formal.alias_info and holds(formal.alias_info))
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
        is_returned = any(result.alias_info for result in op._schema.returns)
        return operands(op, node, lambda alias: is_returned and not alias.is_write)

    assert [str(op) for op, node in calls() if not aliased(op, node) <= set(effects.aliased_by(node))] == []


def test_every_op_that_draws_random_numbers_is_random():
    seeded = [(op, node) for op, node in calls() if torch.Tag.nondeterministic_seeded in op.tags]
    assert [str(op) for op, node in seeded if not effects.is_random(node)] == []


def test_a_composite_op_that_hands_back_its_operand_is_taken_as_aliased():
    """Schemas do not say this, so each op that needs nothing but tensors is called."""
    missed = []
    for op, node in calls():
        required = [formal for formal in op._schema.arguments if not formal.has_default_value()]
        kinds = [str(formal.type) for formal in required]
        if not op._can_decompose() or op._schema.is_mutable or not kinds or op.namespace != "aten":
            continue
        if not set(kinds) <= {"Tensor", "List[Tensor]"} or any(formal.kwarg_only for formal in required):
            continue
        for shape in ((), (2,), (2, 2)):
            given = [torch.ones(shape) for _ in kinds]
            try:
                result = op(*(x if kind == "Tensor" else [x] for x, kind in zip(given, kinds, strict=True)))
            except (RuntimeError, IndexError, ValueError):
                continue
            results = [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            for formal, tensor in zip(required, given, strict=True):
                shares = any(torch._C._is_alias_of(tensor, leaf) for leaf in results)
                if shares and values_in(node.arg(formal.name))[0] not in effects.aliased_by(node):
                    missed.append(f"{op} {formal.name}")
    assert sorted(set(missed)) == []


@pytest.mark.parametrize("op", ["aten.dropout.default", "aten.scaled_dot_product_attention.default"])
def test_dropout_that_is_off_is_not_random(op):
    graph = Graph()
    arguments = {"input": graph.new_value("x", VECTOR)} | ({"p": 0.1, "train": False} if "dropout" in op else {})
    assert not effects.is_random(graph.add(op, arguments, VECTOR))
