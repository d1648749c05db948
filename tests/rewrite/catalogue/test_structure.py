"""The general rules: shape ops by one another, plainer operands, other dtypes, and fewer axes."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import lowering
from tests.rewrite.catalogue.checks import check_opinfo, check_rule, legalized, ops_in

aten = torch.ops.aten


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def most_axes(program):
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    return max(value.dim() for value in values if isinstance(value, torch.Tensor))


def check(model, args, options, *others, dynamic=None, **tolerances):
    program = legalized(model, args, options, dynamic=dynamic)
    for call in (args, *others):
        torch.testing.assert_close(program.module()(*call), model(*call), equal_nan=True, **tolerances)
    return program


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("view", "aten.view"),
        ("reshape", "aten.reshape"),
        ("reshape", "aten.reshape+aten.view+aten._unsafe_view+aten.view_copy"),
        ("squeeze", "aten.squeeze"),
        ("unsqueeze", "aten.unsqueeze+aten.reshape"),
        ("permute", "aten.permute+aten.permute_copy"),
        ("transpose", "aten.transpose"),
        ("select", "aten.select"),
        ("narrow", "aten.narrow+aten.slice+aten.slice_copy"),
        ("split", "aten.split+aten.split_with_sizes"),
        ("unbind", "aten.unbind+aten.select"),
        ("expand", "aten.expand"),
        ("expand", "aten.expand+aten.repeat"),
        ("repeat", "aten.repeat"),
        ("stack", "aten.stack"),
        ("permute_copy", "aten.permute_copy"),
    ],
)
def test_a_shape_op_is_done_by_others(name, without):
    check_opinfo(name, without=without, count=6, where=lambda sample: not any(map(torch.is_tensor, sample.args)))


def test_slices_of_a_dynamic_size_stay_dynamic():
    def model(x):
        return x[1:] * 2, x[:-1] * 2, x[::2] * 2, x[-1] * 2

    check_rule(model, (draw(6, 2),), (draw(9, 2),), without="aten.slice+aten.select", dynamic=[{0: Dim.DYNAMIC(min=4)}])


def test_ops_that_do_nothing_go_but_a_returned_copy_stays_a_copy():
    def model(x):
        return F.dropout(x.detach().t().contiguous().clone(), training=False).view(-1) + 1, x.clone()

    x = draw(2, 3)
    program = check_rule(model, (x,), without="aten.detach+aten.contiguous+aten.clone+aten.dropout")
    assert program.module()(x)[1].data_ptr() != x.data_ptr()


INTS, FLAGS = torch.tensor([[-3, 0, 7], [2**40, 5, -1]]), torch.tensor([[True, False, True], [False, False, True]])
FORMS = {
    "promotion": ("add.Tensor", "mixed", lambda a, b: a + b, (INTS, draw(3))),
    "a 0-d double": ("mul.Tensor", "mixed", lambda a, b: a * b, (draw(3), draw().double())),
    "half by a large 0-d": ("mul.Tensor", "mixed", lambda a, b: a * b, (draw(3).half() / 100, torch.tensor(1e5))),
    "comparing kinds": ("lt.Tensor", "mixed", lambda a, b: a < b, (INTS, draw(3))),
    "the sine of integers": ("sin.default", "self:int64", lambda a: a.sin(), (INTS % 9,)),
    "a sum of flags": ("sum.dim_IntList", "self:bool", lambda a: a.sum(1), (FLAGS,)),
    "a number": ("mul.Tensor", "other:number", lambda a: a * 2.5, (INTS,)),
    "a scalar overload": ("ge.Scalar", "int64", lambda a: a >= 0.5, (INTS,)),
    "alpha": ("sub.Tensor", "alpha:set", lambda a, b: a.sub(b, alpha=3), (draw(3), draw(2, 3))),
    "broadcasting": ("mul.Tensor", "broadcast", lambda a, b: a * b, (draw(2, 1), draw(3))),
    "a negative dim": ("softmax.int", "dim:negative", lambda a: a.softmax(-2), (draw(2, 3),)),
    "no axis": ("exp.default", "self:rank0", lambda a: a.exp(), (draw(),)),
    "an empty piece": ("cat.default", "empty", lambda a, b: torch.cat([a, b, a]), (draw(2, 3), draw(0, 3))),
    "an empty sum": ("sum.dim_IntList", "empty", lambda a: a.sum(0), (draw(0, 3),)),
    "moving flags": ("permute.default", "bool", lambda a: a.permute(1, 0), (FLAGS,)),
    "adding flags": ("add.Tensor", "bool", lambda a: a + a.flip(0), (FLAGS,)),
    "wrapping bytes": ("mul.Tensor", "int8", lambda a: a * a, (torch.tensor([100, -7], dtype=torch.int8),)),
    "half precision": ("tanh.default", "float16", lambda a: a.tanh(), (draw(4).half(),)),
    "indices": ("index_select.default", "index:int64", lambda a, i: a.index_select(0, i), (draw(3), torch.tensor([2]))),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_refused_form_becomes_a_plainer_one(name, tmp_path):
    op, form, model, args = FORMS[name]
    target = tmp_path / "npu.toml"
    target.write_text(f'extends = "base.toml"\n[ops]\n"aten.{op}" = {{ refuses = ["{form}"] }}\n')
    (tmp_path / "base.toml").write_text(f"ops = {[f'aten.{name}' for name in PLAIN.split()]}\n")
    before = legalized(model, args, "max_rank=8")
    after = check(model, args, f"target={target}")
    assert str(after.graph) != str(before.graph)


PLAIN = "to reshape expand full add mul sub lt ge.Tensor flip"


def test_a_permutation_of_any_rank_takes_four_axes():
    rng = random.Random(0)
    shapes = [[rng.choice([1, 2, 2, 3]) for _ in range(rng.randint(5, 8))] for _ in range(12)]
    orders = [rng.sample(range(len(shape)), len(shape)) for shape in shapes]

    def model(*flat):
        return [x.view(shape).permute(order).flatten() for x, shape, order in zip(flat, shapes, orders, strict=True)]

    assert most_axes(check(model, tuple(draw(*shape).flatten() for shape in shapes), "max_rank=4")) <= 4


PLACES = torch.tensor([[1, -1], [0, 1]])
REGIONS = {
    "windows": lambda x: x.permute(0, 1, 3, 2, 5, 4).contiguous(),
    "broadcasts": lambda x: torch.where(x[:, :1, :, :1, :, :1] > 0, x, x[:1, :, :1, :, :1]).exp(),
    "reductions": lambda x: x.sum((1, 3, 5), keepdim=True) + x.amax(2, keepdim=True) + x.var((-1, -2), keepdim=True),
    "along an axis": lambda x: x.softmax(2).cumsum(-2).sort(3).values + x.max(4, keepdim=True).indices,
    "products": lambda x: F.linear(x @ x[:, :1, :, :1].mT, torch.ones(3, 2)),
    "pieces": lambda x: torch.stack([*torch.cat([x, x[:, :, 1:]], 2).unbind(1), torch.cat([x, x], 2)[:, 0, 1:]], 3),
    "expand": lambda x: x[:, :1, :, :1, :, :1].expand(-1, 2, -1, 3, -1, 2).repeat(1, 2, 1, 1, 1, 2),
    "pad": lambda x: F.pad(x, (1, 0, 0, 0, 2, -1), value=3.0).flip(1, 4).tril(),
    "index": lambda x: torch.cat([x[:, PLACES, :, PLACES].flatten(), x[:, :, PLACES, PLACES].flatten()]),
    "four indices": lambda x: x[:, PLACES, PLACES, PLACES, PLACES],
    "put": lambda x: aten.index_put(x, [None, PLACES, None, PLACES], x[0, 0, 0, 0], True),
    "einsum": lambda x: torch.einsum("abcdef,abcdgf->acbdeg", x, x),
    "writes": lambda x: (y := x.clone(), y[:, 1].mul_(2), y[..., 1:].zero_())[0],
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_of_six_axes_takes_four_with_a_dynamic_batch(name):
    def model(x):
        return REGIONS[name](x.view(-1, 2, 3, 2, 2, 3)).flatten()

    program = check(model, (draw(3, 72),), "max_rank=4", (draw(5, 72),), dynamic=[{0: Dim.DYNAMIC}])
    assert most_axes(program) <= 4


def test_what_a_decomposition_makes_takes_four_axes_too():
    program = check(lambda x: F.pixel_shuffle(x, 2), (draw(2, 8, 3, 3),), "max_rank=4,without=aten.pixel_shuffle")
    assert most_axes(program) <= 4
    assert "aten.pixel_shuffle" not in ops_in(program)


def test_a_weight_is_relabelled_whatever_its_strides():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Parameter(draw(2, 1, 3, 2, 2))
            self.register_buffer("turned", draw(2, 2, 3, 2, 2).transpose(0, 4))

        def forward(self, x):
            return (x.view(2, 2, 3, 2, 2) * self.dense + self.turned).flatten()

    assert most_axes(check(Scale(), (draw(48),), "max_rank=4")) <= 4


def test_an_input_or_output_of_too_many_axes_is_refused_by_name():
    with pytest.raises(lowering.CannotLower, match=r"(?s)the input \w+ has 5.*output 0 \(\w+\) has 6"):
        legalized(lambda x: x[None], (draw(1, 2, 3, 2, 2),), "max_rank=4")
