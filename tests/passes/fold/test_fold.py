"""The `fold` pass, judged by stock PyTorch against the eager function."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import lowering
from lowering.analysis import liveness
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.rewrite.folding.dependence import data_dependent_nodes
from tests.judge import judge, judge_module, run_stock
from tests.programs import Function, export, lower


def ops(path):
    return [node.packet.removeprefix("aten.") for node in storage.load(path).graph.walk()]


def stored_bytes(path):
    return sum(blob.size for blob in {weight.blob for weight in storage.load(path).weights.values()})


def assert_static(path):
    program = storage.load(path)
    assert not data_dependent_nodes(program.graph)
    assert not liveness.symbols_in(program) and not program.ranges
    assert "_assert_scalar" not in ops(path)


@pytest.fixture
def fold(tmp_path):
    """Export and fold a model, bind all arguments but the first, and judge it on two other first arguments."""

    def run(model, x, *bound, spelling="", **options):
        module = model if isinstance(model, nn.Module) else Function(model)
        source = export(module, (x, *bound), tmp_path / "in.pt2", **options)
        names = "+".join(value.name for value in storage.load(source).user_inputs[1:])
        given = ",".join(filter(None, [f"bind={names}" if bound else "", spelling]))
        run.report = lower(source, tmp_path / "out.pt2", f"fold:{given}" if given else "fold", verify=True)
        others = [torch.randn_like(x), torch.randn_like(x)]
        with torch.no_grad():
            expected = [module(other.clone(), *bound) for other in others]
        judge(tmp_path / "out.pt2", [((other,), {}) for other in others], expected)
        return tmp_path / "out.pt2"

    return run


@pytest.mark.parametrize("decompose", [False, True])
def test_what_follows_from_weights_alone_becomes_one_constant(fold, decompose):
    def function(self, x):
        return x * ((self.a * 2 + self.b).t() + torch.arange(3).sin())

    out = fold(Function(function, a=torch.randn(3, 4), b=torch.randn(4)), torch.randn(4, 3), decompose=decompose)
    assert ops(out) == ["mul"]
    assert stored_bytes(out) == 48


def split_by(x, lengths):
    return torch.cat([part.softmax(0) for part in x.split(lengths.tolist())])


def slice_by(x, bounds):
    start, stop = bounds.tolist()
    part = x[start:stop]
    return part * torch.arange(part.shape[0])[:, None] + x[start]


def assign_by(x, mask):
    y = x.clone()
    y[mask] = x[mask] * 2
    return y


def build_mask(x, bounds):
    mask = torch.zeros(6)
    mask[: bounds[1].item()] = 1
    mask.mul_(3)
    return x * mask[:, None]


def write_after_selecting(x, mask):
    chosen = torch.arange(6.0)[mask]
    chosen += x.sum()
    return chosen


MASK = torch.tensor([True, False, True, True, False, False])


@pytest.mark.parametrize(
    ("function", "bound"),
    [
        (split_by, torch.tensor([1, 3, 2])),
        (slice_by, torch.tensor([1, 4])),
        (build_mask, torch.tensor([1, 4])),
        (lambda x, mask: x[mask].sum(0), MASK),
        (lambda x, mask: x.masked_select(mask), torch.arange(12).view(6, 2) % 3 == 0),
        (lambda x, counts: x.repeat_interleave(counts, dim=1), torch.tensor([2, 3])),
        (lambda x, ids: x[ids.unique()] * ids.nonzero().sum(), torch.tensor([4, 0, 4, 1])),
        (lambda x, scale: (x * scale.item(), scale.long().item()), torch.tensor(1.5)),
        (assign_by, MASK),
        (write_after_selecting, MASK),
    ],
)
def test_binding_leaves_nothing_data_dependent(fold, function, bound):
    assert_static(fold(function, torch.randn(6, 2), bound))


def test_a_decomposed_program_folds_too(fold):
    assert_static(fold(split_by, torch.randn(6, 2), torch.tensor([1, 3, 2]), decompose=True))


def test_memory_is_read_as_it_was_at_each_moment(fold):
    def function(x):
        table = torch.ones(4)
        head = table[:2]
        early, doubled = x * table, table * 2
        head.add_(5)
        late = x * table
        total = torch.zeros(4) + 1
        total += x
        return early, doubled + x, late, total, x * torch.ones(4)

    fold(function, torch.randn(4))


@pytest.mark.parametrize("decompose", [False, True])
def test_state_and_its_tied_twin_are_not_constants(tmp_path, decompose):
    def function(self, x):
        y = x + self.count * 2 + self.fixed * 3
        self.count[:1].add_(1)
        return y

    def make():
        return Function(function, count=torch.zeros(2), fixed=torch.ones(2))

    source = export(make(), (torch.randn(2),), tmp_path / "in.pt2", decompose=decompose)
    lower(source, tmp_path / "out.pt2", "fold", verify=True)
    assert ops(tmp_path / "out.pt2").count("mul") == 1
    program = torch.export.load(tmp_path / "out.pt2").module()
    assert [program(torch.zeros(2))[0].item() for _ in range(3)] == [3, 5, 7]


def test_a_buffer_that_shares_written_memory_is_not_folded(tmp_path):
    def function(self, x):
        self.whole.add_(1)
        return x + self.part * 2

    whole = torch.zeros(4)
    source = export(Function(function, whole=whole, part=whole[:2]), (torch.randn(2),), tmp_path / "in.pt2")
    lower(source, tmp_path / "out.pt2", "fold")
    assert "mul" in ops(tmp_path / "out.pt2")


def test_a_returned_constant_can_be_written_to_by_the_caller(fold, tmp_path):
    out = fold(lambda x, y: (x + 1, torch.arange(3.0) * 2, y, y[:1]), torch.randn(3), torch.ones(2))
    module = torch.export.load(out).module()
    for output in module(torch.zeros(3)):
        output.fill_(-1)
    assert [output.tolist() for output in module(torch.zeros(3))[1:]] == [[0, 2, 4], [1, 1], [1]]
    again = lower(out, tmp_path / "again.pt2", "fold").passes[0].changes.counts
    assert (again["nodes"], again["constants"]) == (0, 0)


def test_random_ops_stay_random(tmp_path):
    def function(x):
        return x + torch.rand(3) + nn.functional.dropout(torch.ones(3), 0.5) + torch.zeros(3).normal_()

    lower(export(function, (torch.randn(3),), tmp_path / "in.pt2"), tmp_path / "out.pt2", "fold", verify=True)
    assert {"rand", "dropout", "normal_"} <= set(ops(tmp_path / "out.pt2"))


def test_a_small_constant_is_not_blown_up(fold):
    def function(self, x):
        ramp = torch.arange(300.0) * self.scale
        return x + ramp[:, None] * ramp + (self.scale * 2).expand(300, 300)

    model = Function(function, scale=torch.tensor(0.01))
    assert stored_bytes(fold(model, torch.randn(300, 300))) < 4000
    assert "would add 360 kB" in fold.report.passes[0].changes.left[0].reason
    assert ops(fold(model, torch.randn(300, 300), spelling="max_bytes=400000")) == ["add", "add"]


def test_a_large_weight_is_replaced_but_never_duplicated(fold):
    def function(self, x):
        return x @ (self.only * 2) + x @ self.shared + x @ self.shared.tanh() + x @ self.viewed.t() + x @ -self.tied

    weights = {name: torch.randn(200, 200) / 20 for name in ("only", "shared", "viewed", "tied")}
    out = fold(Function(function, **weights, twin=weights["tied"]), torch.randn(2, 200))
    assert stored_bytes(out) == 4 * 160_000
    assert [op for op in ops(out) if op not in ("matmul", "add")] == ["tanh", "t", "neg"]


def test_narrow_weights_stay_narrow(fold):
    def function(self, x):
        return x @ (self.small.to(torch.float32) * self.scale).t() + x @ self.whole.float()

    small, whole = torch.randn(4, 4).to(torch.float8_e4m3fn), torch.randint(9, (4, 4), dtype=torch.int8)
    out = fold(Function(function, small=small, scale=torch.rand(4, 1), whole=whole), torch.randn(2, 4))
    assert set(storage.load(out).weights) == {"small", "scale", "whole"}


def test_quantization_and_annotated_values_stay(tmp_path):
    import fixtures

    source = fixtures.path("q_cnn_unfolded")
    lower(source, tmp_path / "out.pt2", "fold", verify=True)
    assert [op for op in ops(tmp_path / "out.pt2") if "quant" in op] == [op for op in ops(source) if "quant" in op]

    model = Function(lambda self, x: x + (self.a * 2).sin(), a=torch.ones(2))
    program = storage.load(export(model, (torch.randn(2),), tmp_path / "in.pt2"))
    program.annotate("note", program.graph.first.result)
    assert [node.packet for node in lowering.lower(program, "fold").graph] == ["aten.mul", "aten.sin", "aten.add"]


def test_folding_reaches_into_regions_without_grad_or_autocast(fold):
    def function(x, lengths):
        with torch.no_grad():
            table = lengths.float().cos()
            with torch.autocast("cpu", enabled=False):
                y = split_by(x, lengths) * table.sum()
        with torch.autocast("cpu", torch.bfloat16):
            rounded = table[None] @ table[:, None]
        return y + table[:2] + rounded

    out = fold(function, torch.randn(6, 2), torch.tensor([1, 3, 2]))
    assert_static(out)
    assert "cos" not in ops(out)


def test_a_known_predicate_takes_its_branch(fold):
    def function(x, flag):
        def inner(x, flag):
            return torch.cond(flag.sum() > 5, lambda x: x.tan(), lambda x: x.sin(), (x,))

        return torch.cond(flag.sum() > 0, inner, lambda x, flag: x.cos(), (x, flag))

    assert ops(fold(function, torch.randn(3), torch.ones(2))) == ["sin"]


def test_constants_fold_inside_branches_and_loops_but_carried_values_do_not(fold):
    def function(x, scale):
        y = torch.cond(x.sum() > 0, lambda x: x * scale.exp(), lambda x: x - scale.exp().log1p(), (x,))
        start = torch.zeros((), dtype=torch.long)
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * scale.cos() + i), (start, y))[1]

    out = fold(function, torch.randn(3), torch.rand(3))
    assert {"cond", "while_loop"} <= {op.removeprefix("higher_order.") for op in ops(out)}
    assert not {"exp", "log1p", "cos"} & set(ops(out))


def test_a_transposed_constant_can_still_be_viewed(fold):
    def function(x, y):
        return ((y * 2).t() + x.t()).t().view(-1), (y.t() * x.t()).t().view(-1), x[0] + y.as_strided((3,), (2,))

    fold(function, torch.randn(2, 3), torch.randn(2, 3))


class Scaled(nn.Module):
    def forward(self, x, scale, extra):
        return x * scale[:, None] + extra["bias"].sum() * extra["steps"] + torch.arange(x.shape[0])[:, None]


def scaled(tmp_path):
    args = torch.randn(4, 5), torch.rand(4), {"bias": torch.rand(2), "steps": 3}
    rows = Dim("rows", max=9)
    dynamic = {0: rows, 1: Dim.DYNAMIC}, {0: rows}, {"bias": None, "steps": None}
    return export(Scaled(), args, tmp_path / "in.pt2", dynamic=dynamic), args


def test_values_from_a_file_fix_the_sizes_that_they_share(tmp_path):
    source, (_, _, extra) = scaled(tmp_path)
    save_file({"scale": (scale := torch.rand(7)), "stray": torch.ones(1)}, tmp_path / "values.safetensors")
    spelling = f"fold:bind=scale+extra,inputs={tmp_path / 'values.safetensors'}"
    report = lower(source, tmp_path / "out.pt2", spelling, verify=True)
    assert report.passes[0].changes.data["bound"] == ["scale", "extra_bias", "extra_steps"]
    assert "stray" in report.passes[0].changes.warnings[0]
    judge_module(tmp_path / "out.pt2", lambda x: Scaled()(x, scale, extra), (torch.randn(7, 3),), (torch.randn(7, 8),))
    assert "arange" not in ops(tmp_path / "out.pt2")
    with pytest.raises(AssertionError):
        run_stock(tmp_path / "out.pt2", [((torch.randn(4, 5),), {})])


def test_values_that_the_program_cannot_take_are_refused(tmp_path):
    source, _ = scaled(tmp_path)

    def bind(source, **values):
        save_file(values, tmp_path / "values.safetensors")
        lower(source, tmp_path / "out.pt2", f"fold:inputs={tmp_path / 'values.safetensors'}")

    with pytest.raises(BadInput, match="did you mean scale"):
        lower(source, tmp_path / "out.pt2", "fold:bind=scael")
    with pytest.raises(BadInput, match="no input 'scael'"):
        bind(source, scael=torch.rand(4))
    with pytest.raises(CannotLower, match="outside its range"):
        bind(source, scale=torch.rand(12))
    with pytest.raises(CannotLower, match=r"scale is float32\[.*\], not int64\[4\]"):
        bind(source, scale=torch.arange(4))
    source = export(split_by, (torch.randn(6, 2), torch.tensor([4, 2])), tmp_path / "split.pt2")
    with pytest.raises(CannotLower, match=r"(?s)an assert of the program fails.*Eq.* at programs.py"):
        bind(source, args_1=torch.tensor([4, 3]))
    source = export(lambda x, y: x + y.add_(1), (torch.randn(2), torch.randn(2)), tmp_path / "writes.pt2")
    with pytest.raises(CannotLower, match="writes to it"):
        bind(source, args_1=torch.ones(2))
    assert not (tmp_path / "out.pt2").exists()
