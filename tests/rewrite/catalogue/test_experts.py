"""Grouped products, and selections by a mask."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (it registers the op)
from torch.export import Dim

from lowering.errors import CannotLower
from lowering.rewrite.catalogue import experts
from tests.programs import Function
from tests.rewrite.catalogue.checks import check_rule, legalized, ops_in

FALLBACK = "transformers.grouped_mm_fallback"
grouped = torch.ops.transformers.grouped_mm_fallback


def routed(rows, count, seed=0):
    """The offsets of a lopsided routing, which may leave the last rows out."""
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.multinomial(torch.rand(count + 1, generator=generator) ** 4, rows, True, generator=generator)
    return chosen.bincount(minlength=count + 1)[:count].cumsum(0).int()


def transposed_product(x, weights, offsets):
    return grouped(x, weights.transpose(-2, -1), offsets)


@pytest.mark.parametrize("rule", [experts.gather_used_experts, experts.pad_experts_to_blocks, experts.run_every_expert])
def test_each_form_is_right_for_any_routing(rule, monkeypatch):
    monkeypatch.setattr(experts, "_MOST_GATHERED", 40)
    for seed in range(60):
        count = seed % 7 + 1
        rows = seed % count + 1 if rule is experts.gather_used_experts else seed // 2 + 1
        x, weights, offsets = torch.randn(rows, 3), torch.randn(count, 3, 4), routed(rows, count, seed)
        weights[seed % count, 0, 0] = torch.inf  # which must not reach the rows of other experts
        got = rule(x, weights.mT if seed % 2 else weights, offsets, bool(seed % 2))
        torch.testing.assert_close(got, grouped(x, weights, offsets), equal_nan=True)


def test_a_few_rows_touch_only_their_experts():
    program = check_rule(
        transposed_product, (torch.randn(2, 6), torch.randn(32, 5, 6), routed(2, 32)), without=FALLBACK
    )
    weights = [node for node in program.graph.nodes if node.op == "placeholder"][1]
    (reader,) = weights.users
    assert reader.target is torch.ops.aten.index_select.default and reader.meta["val"].shape == (2, 5, 6)


@pytest.mark.parametrize(
    "without", [FALLBACK, f"{FALLBACK}+torch.sym_min", f"{FALLBACK}+aten.bmm+aten.index_select+aten.gather"]
)
def test_the_number_of_rows_stays_dynamic(without):
    calls = [(torch.randn(rows, 6), torch.randn(4, 5, 6), routed(rows, 4, rows)) for rows in (10, 2, 3, 8, 77)]
    check_rule(transposed_product, *calls, without=without, dynamic=[{0: Dim.DYNAMIC}, None, None])


@pytest.mark.parametrize("shapes", [((16, 8), (3, 8, 8)), ((3, 8, 8), (8, 16)), ((8, 16), (16, 8)), ((3, 8, 8),) * 2])
def test_every_layout_of_pytorchs_own_op(shapes):
    a, b = (torch.randint(-3, 4, shape).bfloat16() for shape in shapes)
    offsets = () if a.dim() == b.dim() == 3 else (torch.tensor([8, 8, 16]).int(),)
    check_rule(lambda *args: torch._grouped_mm(*args), (a, b, *offsets), without="aten._grouped_mm")


def test_the_command_needs_no_transformers_and_reports_the_cost(tmp_path):
    args = (torch.randn(32, 6), torch.randn(4, 5, 6), routed(32, 4))
    model = Function(lambda x, weights: transposed_product(x, weights, (x[:4, 0] > 0).cumsum(0) * 8))
    torch.export.save(torch.export.export(model, args[:2]), tmp_path / "in.pt2")
    code = "import sys; sys.modules['transformers'] = None; import runpy\n"
    code += "runpy.run_module('lower_model_cli', run_name='__main__')"
    line = f"run in.pt2 -o out.pt2 -p legalize:without={FALLBACK} --verify".split()
    result = subprocess.run([sys.executable, "-c", code, *line], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "multiplies 56 rows for 32" in " ".join((result.stdout + result.stderr).split())


def test_counts_of_a_known_length():
    def model(ids):
        counts = ids.bincount(minlength=4)
        torch._check(counts.shape[0] == 4)
        return counts.cumsum(0), ids.bincount(minlength=5)[:5], ids.float().histc(4, 0, 3)

    check_rule(model, (torch.tensor([3, 0, 3, 1]),), (torch.tensor([0, 0, 1, 1]),), without="aten.bincount+aten.histc")


WEIGHT = torch.randn(4, 4)
SELECTING = "aten.index+aten.nonzero+aten.nonzero_numpy+aten.where.default+aten.masked_select+aten.masked_scatter"


def add_to_rows(x, kinds):
    x = x * 1
    x[kinds == 1] += WEIGHT[:1]
    return x


def run_a_layer_on_rows(x, kinds):
    out = torch.zeros_like(x)
    hidden = F.layer_norm(F.gelu(F.linear(x[kinds > 0], WEIGHT)), [4])
    out[kinds > 0] = hidden.softmax(-1) * x[kinds > 0].sum(-1, keepdim=True)
    return out


def take_logs_of_some(x, kinds):
    x, mask = x.clone(), (x > 0) & (kinds > 0).unsqueeze(-1)
    x[mask] = x[mask].log()
    return x, x.masked_select(mask).sqrt().sum(), x[kinds == 1].mean(0)


def look_up_valid_ids(x, kinds):
    x, ids = x.clone(), kinds * 100 - 99
    x[kinds == 1] = F.embedding(ids[kinds == 1], WEIGHT)
    return x


def loop_over_experts(x, kinds):
    x, routes = x.flatten(0, 1), torch.stack([kinds.flatten(), (kinds.flatten() + 1) % 3])
    out = torch.zeros_like(x)
    for expert in range(2):
        slot, token = torch.where(routes == expert)
        hidden = F.linear(x[None, token].reshape(-1, 4), WEIGHT + expert)
        out.index_add_(0, token, hidden * x[token, slot, None])
    return out


def place_image_tokens(x, kinds):
    mask, features = (kinds == 1).unsqueeze(-1).expand_as(x), WEIGHT[:3]
    torch._check(x[mask].numel() <= features.numel())
    return x.masked_scatter(mask, features)


def fill_rows(x, kinds):
    x = x.clone()
    x[kinds == 1] = WEIGHT[0]
    x[:, kinds[0] == 2] = 5.0
    return x


@pytest.mark.parametrize("dynamic", [None, [{0: Dim.DYNAMIC}] * 2], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "model",
    [add_to_rows, run_a_layer_on_rows, take_logs_of_some, look_up_valid_ids, loop_over_experts, place_image_tokens],
)
def test_a_selection_goes_with_its_sizes(model, dynamic):
    kinds = torch.tensor([[0, 1, 2], [1, 0, 1]])
    calls = [(torch.randn(2, 3, 4), kinds), (torch.randn(2, 3, 4), kinds * 0)]
    if dynamic:
        calls.append((torch.randn(4, 3, 4), torch.cat([kinds * 2, kinds])))
    program = check_rule(model, *calls, without=SELECTING, dynamic=dynamic)
    assert not any(str(symbol).startswith("u") for symbol in program.range_constraints)


def test_writing_through_a_mask_needs_no_index_put():
    args = (torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [1, 0, 1]]))
    check_rule(fill_rows, args, without="aten.index_put+aten.index_put_")


def test_a_selection_of_a_promised_size():
    def model(x, mask):
        rows = x[mask]
        torch._check(rows.shape[0] == 2)
        return rows.flip(0)

    check_rule(model, (torch.randn(4, 3), torch.tensor([False, True, False, True])), without="aten.index")


@pytest.mark.parametrize(
    "mix",
    [
        lambda rows: rows.cumsum(0),
        lambda rows: rows.softmax(0),
        lambda rows: rows / rows.shape[0],
        lambda rows: rows.flip(0),
    ],
)
def test_ops_that_mix_the_selected_rows_are_refused(mix):
    def model(x, mask):
        return x.index_put((mask,), mix(x[mask]))

    with pytest.raises(CannotLower, match="depends on the data"):
        legalized(model, (torch.randn(4, 3), torch.tensor([False, True, False, True])), "without=aten.index")


def test_a_legal_selection_stays():
    program = legalized(add_to_rows, (torch.randn(2, 3, 4), torch.ones(2, 3)), "without=aten.eq")
    assert "aten.index" in ops_in(program)
