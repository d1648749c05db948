"""The pass: what it leaves alone, narrowing, control flow, its report and its errors, and users' rules."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import lowering
from lowering.passes.base import Fidelity
from lowering.passes.legalize import Legalize
from lowering.rewrite import catalogue
from lowering.rewrite.rules import Rules
from tests.programs import Function, export
from tests.rewrite.catalogue.checks import check_rule, legalized, ops_in

X, IDS = torch.linspace(-2, 3, 12).view(3, 4), torch.tensor([[2, 0, 1, 3]])


@pytest.fixture
def report(tmp_path):
    def apply(model, args, **options):
        torch.export.save(torch.export.export(Function(model), args), tmp_path / "in.pt2")
        return Legalize(**options).apply(lowering.load(tmp_path / "in.pt2"))

    return apply


def makers_of(program, dtype):
    nodes = (node for node in program.graph.nodes if getattr(node.meta.get("val"), "dtype", None) == dtype)
    return sorted(str(node.target) for node in nodes)


def test_writes_and_dead_nodes_that_are_legal_stay():
    def model(x):
        x.cos()
        return x.square().add_(1)

    assert {"aten.cos", "aten.add_"} <= ops_in(check_rule(model, (X,), without="aten.square"))


def test_a_write_that_the_target_lacks_is_made_functional(report):
    assert report(lambda x: x.exp().add_(1), (X,), without=("aten.add_",)).counts["writes"] == 1


def test_a_dropped_check_on_data_is_a_warning(report):
    def model(x):
        torch._assert_async(x.sum() > 0)
        return x.to(torch.int32)

    changes = report(model, (X,), without=("aten._assert_async", "aten._assert_tensor_metadata"))
    assert changes.counts["checks_dropped"] == 2
    assert [text[:23] for text in changes.warnings] == ["dropped 1 check on data"]


def test_all_nodes_without_a_rule_are_in_one_error():
    with pytest.raises(lowering.CannotLower) as caught:
        legalized(lambda x: (torch.linalg.eig(x)[0], x.geqrf()[0]), (X[:, :3],), "without=linalg_eig+geqrf")
    reasons = [problem.reason for problem in caught.value.problems]
    assert reasons == [
        f"the target has no kernel for aten.{op}, and there is no rule for it" for op in ("linalg_eig", "geqrf")
    ]


def test_int64_is_left_only_where_aten_insists():
    def model(x, ids):
        places = (ids != 0).cumsum(1) + torch.arange(4) % 2 - 1
        return F.embedding(ids, x.t()), x.gather(1, places.clamp(0, 3)), x.argmax(1) * 2, x.topk(2).indices.sum()

    program = legalized(model, (X, IDS), "without=int64")
    assert makers_of(program, torch.int64) == ["<built-in function getitem>", "aten.argmax.default", "aten.to.dtype"]
    got = program.module()(X, IDS.int())
    torch.testing.assert_close(got, model(X, IDS), check_dtype=False)
    assert [tensor.dtype for tensor in got[2:]] == [torch.int32] * 2


@pytest.mark.parametrize(
    "model",
    [
        lambda x, ids: ids * 2**31,
        lambda x, ids: ids < 2**40,
        lambda x, ids: x.long(),
        lambda x, ids: (small := x.clamp(0, 9), small.mul_(1e12), (small + 1).long())[-1],
        lambda x, ids: (torch.arange(4) * 2**29).sum(),
        lambda x, ids: torch.arange(4) << 30,
        lambda x, ids: ids + torch.tensor([2**35]),
        lambda x, ids: x.int().long() + 1,
        lambda x, ids: ids.masked_fill(ids > 1, torch.iinfo(torch.int64).min),
    ],
)
def test_integers_that_may_not_fit_are_refused(model):
    with pytest.raises(lowering.CannotLower, match="beyond int32"):
        legalized(model, (X, IDS), "without=int64")


def test_what_is_assumed_of_each_input_is_reported(report):
    changes = report(lambda a, b, x: (a * 1000, b.flip(1), x.clamp(0, 9).long()), (IDS, IDS + 1, X), without=("int64",))
    assert len(changes.warnings) == len(changes.data["notes"]) == 1
    assert "below 2,097,152" in changes.warnings[0]


def test_float64_is_lossy_and_leaves_the_signature(report):
    def model(x):
        return (x * torch.tensor([0.1], dtype=torch.float64)).exp()

    changes = report(model, (X.double(),), without=("float64",))
    assert (changes.fidelity, changes.error_bound) == (Fidelity.LOSSY, 1e-4)
    torch.testing.assert_close(legalized(model, (X.double(),), "without=float64").module()(X), model(X).float())


def test_a_target_that_lacks_a_dtype_converts_at_the_edge(tmp_path):
    (tmp_path / "npu.toml").write_text('dtypes = ["float32", "int32"]\n')
    args = (X.double(), IDS)
    program = legalized(lambda x, ids: (x.exp(), ids + 1), args, f"target={tmp_path}/npu.toml")
    torch.testing.assert_close(program.module()(*args), (X.double().exp(), IDS + 1), rtol=1e-5, atol=0)
    assert len(makers_of(program, torch.float64)) == len(makers_of(program, torch.int64)) == 2
    assert {"aten.exp.default"} < set(makers_of(program, torch.float32))


def test_an_op_that_refuses_int32_indices_gives_way_where_int64_is_lacking(tmp_path):
    (tmp_path / "npu.toml").write_text(
        'extends = "onnx"\n[ops]\n"aten.index.Tensor" = { refuses = ["indices:int32"] }\n'
    )
    program = legalized(lambda x, ids: x.t()[ids], (X, IDS), f"target={tmp_path}/npu.toml,without=int64")
    torch.testing.assert_close(program.module()(X, IDS.int()), X.t()[IDS])
    assert not makers_of(program, torch.int64)


def test_a_size_that_nothing_else_gives_is_refused(tmp_path):
    path = export(lambda x: x.shape[0] * 2, [X], tmp_path / "in.pt2", dynamic=[{0: torch.export.Dim("rows")}])
    with pytest.raises(lowering.CannotLower, match="nothing else gives this size"):
        Legalize(without=("aten.sym_size",)).apply(lowering.load(path))


def test_cond_becomes_a_choice_only_if_both_branches_are_safe():
    def safe(x):
        return torch.cond(x.min() > 0, lambda x: x.log(), lambda x: x * 2, (x,))

    program = legalized(safe, (X,), "without=higher_order.cond")
    assert "aten.where" in ops_in(program)
    for x in (X, X + 5):
        torch.testing.assert_close(program.module()(x), safe(x))
    with pytest.raises(lowering.CannotLower, match="not safe to run"):
        legalized(
            lambda x, i: torch.cond(i.max() < 4, lambda x, i: x.gather(1, i), lambda x, i: i.float(), (x, i)),
            (X, IDS),
            "without=higher_order.cond",
        )


def test_short_loops_are_unrolled():
    def model(x):
        last, sums = scan(lambda total, row: (total + row, total * row), torch.ones(4), x)
        return last, sums, map_rows(lambda row: row.softmax(0), x)

    program = legalized(model, (X,), "without=higher_order.scan+higher_order.map_impl")
    assert not ops_in(program) & {"scan", "map_impl"}
    torch.testing.assert_close(program.module()(X), model(X))


def test_a_vmap_is_removed_from_around_an_illegal_node():
    check_rule(lambda x: torch.vmap(lambda row: row.square().sum())(x), (X,), without="aten.square")


@pytest.fixture
def own_rules(monkeypatch):
    monkeypatch.setattr(catalogue, "plugged_in", rules := Rules())
    monkeypatch.setattr(catalogue.load(), "_first", rules)


def test_a_users_rule_goes_first_and_serves_custom_ops(own_rules):
    @torch.library.custom_op("legalized::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    lowering.rule("legalized.twice")(lambda x: x + x)
    lowering.rule(torch.ops.aten.square)(lambda x: x.abs() * x.abs())
    assert "aten.abs" in ops_in(check_rule(lambda x: twice(x).square(), (X,), without="legalized.twice+aten.square"))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.nothing, r"raised AttributeError.*test_legalize.py:\d+"),
        (lambda x: (x[0], x[0]), "gives the shape"),
    ],
)
def test_a_broken_rule_refuses_its_node(own_rules, function, words):
    lowering.rule("aten.geqrf")(function)
    with pytest.raises(lowering.CannotLower, match=words):
        legalized(lambda x: x.geqrf()[0], (X,), "without=aten.geqrf")
