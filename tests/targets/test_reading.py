"""A user's target file: what it means, and how each mistake in it is told."""

from dataclasses import fields
from pathlib import Path

import pytest

from lowering.errors import BadInput
from lowering.ir.graph import Graph
from lowering.ir.types import DType, TensorType
from lowering.targets import reading, userfile
from lowering.targets.target import Limits, Target

pytestmark = pytest.mark.usefixtures("empty_folder")


def read(text, name="npu.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return reading.find(name)


def takes(target, op, dtype=DType.float32, rank=2, **literals):
    graph, tensor = Graph(), TensorType.dense(dtype, (2,) * rank)
    return not target.objection(graph.add(op, {"self": graph.new_value("x", tensor), **literals}, tensor))


@pytest.mark.parametrize(
    "text",
    [
        'ops = ["relu", "add.Tensor", "my_ops.twice"]',
        'ops = ["aten::relu", "torch.ops.aten.add.Tensor", "my_ops::twice"]',
        'ops = ["aten.relu", { "aten.add.Tensor" = {} }, "my_ops.twice.default"]',
        "[ops]\nrelu = true\naten.add.Tensor = {}\nmy_ops.twice = true",
        "[ops.aten.relu]\n[ops.add.Tensor]\n[ops.'my_ops.twice']",
    ],
)
def test_ops_may_be_a_list_or_a_table_in_any_spelling(text):
    target = read(text)
    assert all(takes(target, op) for op in ("aten.relu.default", "aten.add.Tensor", "my_ops.twice.default"))
    assert not any(takes(target, op) for op in ("aten.add.Scalar", "aten.relu_.default", "my_ops.thrice.default"))
    assert takes(target, "aten.sym_size.int") and takes(target, "_operator.mul")


def test_limits_hold_for_all_ops_or_for_one():
    target = read("""
        dtypes = ["float32", "int32", "int64"]
        max_rank = 4
        without = ["int64"]
        [ops]
        relu = true
        sin = { dtypes = "float32", max_rank = 2 }
        amax = { refuses = ["keepdim=False self:rank3"] }
    """)
    assert takes(target, "aten.relu.default", DType.int32, 4)
    assert not takes(target, "aten.relu.default", DType.int64) and not takes(target, "aten.relu.default", rank=5)
    assert takes(target, "aten.sin.default")
    assert not takes(target, "aten.sin.default", DType.int32) and not takes(target, "aten.sin.default", rank=3)
    assert takes(target, "aten.amax.default") and takes(target, "aten.amax.default", rank=3, keepdim=True)
    assert not takes(target, "aten.amax.default", rank=3)


def test_a_file_adds_to_overrides_and_removes_from_the_one_it_extends():
    base = 'state = false\nmax_rank = 3\nwithout = ["div"]\n[ops]\n"add.Tensor" = { max_rank = 1 }\nmul = {}\nsub = {}'
    read(base, "chips/base.toml")
    ops = '[ops]\nadd = true\n"mul.Scalar" = false\n"div.Tensor" = true\ncos = true'
    target = read(f'extends = "base.toml"\nmax_rank = 4\nwithout = ["sub"]\n{ops}', "chips/npu.toml")
    assert all(takes(target, f"aten.{op}", rank=4) for op in ("add.Tensor", "mul.Tensor", "div.Tensor", "cos.default"))
    assert not any(takes(target, f"aten.{op}") for op in ("mul.Scalar", "div.Scalar", "sub.Tensor", "sin.default"))
    assert (target.name, target.state, target.backend) == ("npu", False, "")
    assert target.files == (Path("chips/npu.toml"), Path("chips/base.toml"))


def test_a_file_that_extends_a_built_in_target_keeps_its_back_end():
    target = read('extends = "onnx"\nwithout = ["add"]\nops = ["my_ops.twice"]')
    assert target.backend == "onnx" and takes(target, "my_ops.twice.default")
    assert takes(target, "aten.mul.Tensor") and not takes(target, "aten.add.Tensor")
    assert takes(reading.find("onnx"), "aten.add.Tensor")


def test_without_a_list_of_ops_all_others_are_taken():
    target = read("[ops]\nunfold = false")
    assert takes(target, "aten.sin.default") and not takes(target, "aten.unfold.default")


def test_an_empty_list_of_ops_takes_none():
    assert not takes(read("ops = []"), "aten.sin.default")


def test_every_field_can_be_set():
    given = {"name": "a", "description": "b", "probed": "c", "backend": "litert"}
    flags = [field.name for field in fields(Target) if type(field.default) is bool]
    flipped = {name: not getattr(Target(), name) for name in flags}
    lines = [f'{key} = "{text}"' for key, text in given.items()] + [f"{k} = {v}".lower() for k, v in flipped.items()]
    target = read("\n".join(lines))
    assert {key: getattr(target, key) for key in given | flipped} == given | flipped
    others = {"ops", "without", "limits", "files", "bans", "learnt", "preferences"}
    assert {field.name for field in fields(Target)} - {*given, *flags} == others


@pytest.mark.parametrize(
    ("text", "line", "told"),
    [
        ('ops = [\n"relu",\n"unflod",\n]', 3, "did you mean unfold?"),
        ('ops = ["aten.unflod"]', 1, "did you mean aten.unfold?"),
        ('ops = ["unflod.default"]', 1, "did you mean unfold?"),
        ('ops = ["atne.unfold"]', 1, "did you mean aten.unfold?"),
        ('ops = ["add.Tensr"]', 1, "did you mean Tensor?"),
        ('ops = ["torch.nn.Linear"]', 1, "did you mean linear"),
        ('ops = ["cond"]', 1, "did you mean higher_order.cond?"),
        ('ops = ["add, mul"]', 1, "is not the name of an op"),
        ("ops = [1]", 1, "ops takes a list of names"),
        ("\n[ops.conv2dd]", 2, "did you mean conv2d"),
        ("[ops.conv2d]\nmax_rnak = 4", 2, "did you mean max_rank?"),
        ("[ops]\nrelu = 1", 2, "relu takes true, false or limits"),
        ("[ops]\nrelu = true\nmax_rank = 4", 3, "move max_rank above [ops]"),
        ("[ops.relu]\ndynamic = false", 2, "move dynamic above [ops]"),
        ('[ops]\nrelu = true\n"aten.relu" = false', 3, "given twice"),
        ('[ops]\nsum = { refuses = ["keepdims=false"] }', 2, "did you mean keepdim?"),
        ('[ops]\nsum = { refuses = ["keepdim=flase"] }', 2, "did you mean false?"),
        ('[ops]\nsum = { refuses = ["self:flaot16"] }', 2, "did you mean self:float16"),
        ('[ops]\nsum = { refuses = ["input:bool"] }', 2, "its arguments are self"),
        ('[ops]\nconv2d = { refuses = ["stride=2"] }', 2, "stride:set"),
        ('refuses = ["dynamc"]', 1, "did you mean dynamic?"),
        ('refuses = [""]', 1, "there is no fact"),
        ('\ndtypes = ["flaot32"]', 2, "did you mean float32"),
        ('dtypes = ["fp16"]', 1, "did you mean float16?"),
        ('without = ["long"]', 1, "did you mean int64?"),
        ('without = ["flaot64"]', 1, "did you mean float64"),
        ("# max_rnak\nmax_rnak = 4", 2, "did you mean max_rank?"),
        ("max_rank = true", 1, "a whole number"),
        ('dynamic = "no"', 1, "true or false"),
        ('extends = "onxx"', 1, "did you mean onnx?"),
        ('extends = "npv.toml"', 1, "there is no file npv.toml"),
        ('\nextends = "npu.toml"', 2, "extends itself: npu.toml -> npu.toml"),
        ('backend = "lite"', 1, "did you mean litert?"),
        ("version = 2\nnew_key = 1", 1, "upgrade lower-model"),
    ],
)
def test_a_mistake_is_told_with_its_line(text, line, told):
    with pytest.raises(BadInput) as caught:
        read(text)
    assert str(caught.value).startswith(f"npu.toml:{line}: ") and told in str(caught.value)


def test_a_cycle_of_several_files_is_refused():
    Path("b.toml").write_text('extends = "./a.toml"')
    with pytest.raises(BadInput, match="b.toml:1: the target extends itself: a.toml -> b.toml -> a.toml"):
        read('extends = "b.toml"', "a.toml")


@pytest.mark.parametrize(
    ("name", "hint"), [("executorh", "executorch?"), ("my_npu", "my_npu.toml?"), ("xnnpack", "the targets are onnx,")]
)
def test_a_misspelt_target_suggests_the_right_one(name, hint):
    Path("my_npu.toml").touch()
    with pytest.raises(BadInput) as caught:
        reading.find(name)
    assert hint in caught.value.hint


def test_narrowing_is_checked_as_a_file_is():
    target = reading.narrowed(Target(limits=Limits(max_rank=3)), ["int64", "unfold"], 4)
    assert target.without == {"aten.unfold"} and target.limits.max_rank == 3
    assert takes(target, "aten.sin.default") and not takes(target, "aten.sin.default", DType.int64)
    for without, rank, told in [(["unflod"], None, "unfold"), (["int46"], None, "int64"), ([], -1, "at least 1")]:
        with pytest.raises(BadInput, match=told):
            reading.narrowed(Target(), without, rank)


@pytest.mark.parametrize("name", reading.BUILT_IN)
def test_a_built_in_table_passes_the_checks_and_reads_the_same(name):
    quick, checked = reading.find(name), reading.read(reading.DATA / f"{name}.toml")
    assert dict.fromkeys(userfile.BOOKKEEPING, Limits()) | dict(quick.ops) == checked.ops
    assert quick.limits.dtypes <= checked.limits.dtypes and quick.limits.refuses == checked.limits.refuses
    assert quick.limits.max_rank == checked.limits.max_rank
    for key in reading.SETTINGS.keys() - {"backend", "writes_inputs", "takes_constants"}:  # those are in faults.toml
        assert getattr(quick, key) == getattr(checked, key)


def test_an_empty_file_is_refused_since_it_would_take_everything():
    with pytest.raises(BadInput, match="npu.toml: is empty"):
        read("# nothing yet\n")
