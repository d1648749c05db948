"""Which inputs `verify` tries: each test has a fault that shows only on the right ones."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowering
from lowering.archive.blobs import MemoryBlob
from tests.tools.verification.models import program, with_op_after, without_samples


class Tables(nn.Module):
    """Each input indexes a table that is shorter than a made-up integer may be."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(3, 4)

    def forward(self, ids, rows, columns, labels, attention_mask):
        x = self.words(ids.view(2, -1)[:, :5].long()) * attention_mask[..., None]
        picked = x[rows].gather(2, columns[..., None]).sum() * 2.0
        return picked, nn.functional.cross_entropy(x.flatten(0, 1), labels)


def test_without_samples_seeded_indices_are_in_range():
    zeros = [torch.zeros(shape, dtype=torch.int64) for shape in (40, 30, (30, 5), 10, (2, 5))]
    original = without_samples(program(Tables(), *zeros))
    result = lowering.verify(original, original)
    assert result.ok and result.cases == ["seeded inputs"] and not result.notes
    last_word = with_op_after(original, "view", "aten.clamp_max.default", max=1)
    assert not lowering.verify(original, last_word)


def test_seeded_inputs_get_milder_until_the_original_accepts_them():
    def checked(x):
        torch._assert_async((x > 0).all())
        return x.log()

    original = without_samples(program(checked, torch.ones(9)))
    assert lowering.verify(original, original).cases == ["seeded inputs 2"]


def test_samples_of_one_value_are_not_enough():
    result = lowering.verify(
        *(program(function, torch.ones(5)) for function in (lambda x: x * 2, lambda x: x.flip(0) * 2))
    )
    assert [row.ok for row in result.comparisons] == [True, False]


def test_samples_that_cannot_be_opened_are_replaced_and_noted():
    original = program(torch.sin, torch.randn(3))
    original.samples = MemoryBlob(b"not a pickle")
    result = lowering.verify(original, original)
    assert result.cases == ["seeded inputs"] and "cannot be opened" in result.notes[0]


@pytest.mark.parametrize("dim", [0, 1])
def test_each_dynamic_dimension_is_tried_at_a_second_size(dim):
    x, dynamic = torch.randn(4, 6), [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    original = program(lambda x: x / x.shape[dim], x, dynamic=dynamic)
    result = lowering.verify(original, program(lambda y: y / x.shape[dim], x, dynamic=dynamic))
    assert result.comparisons[0].ok and result.failures[0].case.endswith(f"={x.shape[dim] + 3}")
    assert len(lowering.verify(original, original).cases) == 3


def test_a_program_that_lost_its_dynamic_dimension_differs():
    x = torch.randn(4)
    result = lowering.verify(program(torch.sin, x, dynamic=[{0: Dim.DYNAMIC}]), program(torch.sin, x))
    assert "is float32[4], not float32[7]" in str(result)


def test_second_sizes_respect_ranges_derived_sizes_and_guards():
    n = Dim("n", min=3, max=5)
    derived = program(lambda x, y: x + y[::2], torch.randn(5), torch.randn(10), dynamic=[{0: n}, {0: 2 * n}])
    assert lowering.verify(derived, derived).cases[1].endswith("=4")
    guarded = program(lambda x: x.view(-1, 8).sum(1), torch.randn(24), dynamic=[{0: Dim.AUTO}])
    assert int(lowering.verify(guarded, guarded).cases[1].partition("=")[2]) in (16, 32, 48)


def test_a_narrower_range_is_noted():
    wide, narrow = (program(torch.sin, torch.randn(4), dynamic=[{0: Dim("n", max=most)}]) for most in (512, 64))
    assert "to 64, where it could be" in lowering.verify(wide, narrow).notes[0]
    assert not lowering.verify(narrow, wide).notes


def test_given_inputs_are_used_checked_and_left_as_they_were():
    x = torch.rand(4)
    original, clipped = program(lambda x: x.mul_(2), x), program(lambda x: x.mul_(2).clamp(max=5), x)
    given = {"args_0": torch.tensor([1.0, 2, 3, 4])}
    assert lowering.verify(original, clipped) and not lowering.verify(original, clipped, inputs=given)
    assert given["args_0"].tolist() == [1, 2, 3, 4]
    with pytest.raises(lowering.BadInput, match="did you mean args_0"):
        lowering.verify(original, clipped, inputs={"arg_0": x})
    with pytest.raises(lowering.BadInput, match=r"is float32\[4\], not float32\[5\]"):
        lowering.verify(original, clipped, inputs={"args_0": torch.ones(5)})


def test_an_original_that_fails_on_every_input_cannot_be_verified():
    def never(x):
        torch._assert_async(x.sum() == 123.5)
        return x.sin()

    original = program(never, torch.randn(3))
    with pytest.raises(lowering.CannotLower, match="fails on the sample inputs"):
        lowering.verify(original, original)


def test_a_branch_that_the_samples_do_not_take_is_tried_or_noted():
    class Branch(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x * 2.0, lambda x: x.sin(), (x,))

    original = program(Branch(), torch.rand(4))
    faulty = with_op_after(original, "sin", "aten.neg.default")
    assert lowering.verify(original, faulty).failures[0].case == "the sample inputs negated"
    assert not lowering.verify(original, original).notes
    given = lowering.verify(original, faulty, inputs={"x": torch.rand(4)})
    assert given.ok and "no input tried runs false_graph_0 of the node cond" in given.notes[0]


def test_seeded_resized_and_given_inputs_have_the_memory_layout_of_the_export():
    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    original = program(lambda x: x.permute(0, 2, 3, 1).view(-1, 3) * 2, x, dynamic=[{0: Dim.DYNAMIC}])
    assert lowering.verify(original, original, inputs={"args_0": x.contiguous()})
    result = lowering.verify(without_samples(original), original)
    assert result.ok and len(result.cases) == 2 and not result.notes


def test_seeded_inputs_that_had_to_be_all_zero_are_noted():
    original = without_samples(program(lambda ids: torch.arange(1.0, 4)[ids + 2], torch.zeros(20, dtype=torch.int64)))
    assert lowering.verify(original, original).notes == [
        "the original accepts seeded inputs only with one value in args_0"
    ]


def test_sizes_that_no_guard_ties_change_together_if_they_must():
    def tied(x, y):
        return x[torch.arange(y.shape[0])].sum(0) + y[torch.arange(x.shape[0])].sum(0)

    original = program(tied, torch.randn(2, 3), torch.randn(2, 3), dynamic=[{0: Dim.DYNAMIC}] * 2)
    result = lowering.verify(original, original)
    assert result.cases[1].count("=5") == 2 and not result.notes
