"""Programs that keep something from one call to the next."""

import pytest
import torch
from torch import nn

import lowering
from tests.programs import Function, export, lower
from tests.tools.verification.models import program

X = torch.linspace(-2, 3, 8).view(2, 4)


@pytest.mark.parametrize("functional", [False, True])
def test_a_write_to_a_buffer_that_the_original_lacks_differs(functional):
    def drifting(self, x):
        return x.sin() * self.calls.add_(1)

    faulty = program(Function(drifting, calls=torch.zeros(1)), X, functional=functional)
    (failure,) = lowering.verify(program(torch.sin, X), faulty).failures
    assert str(failure) == "mutated calls is state that the original lacks on the sample inputs"


class Accumulator(nn.Module):
    """With `forgets` it writes what it should on the first call, and never reads it."""

    def __init__(self, forgets=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.forgets = nn.Linear(4, 4), nn.Linear(4, 4), forgets
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        hidden = self.first(x)
        return self.second(self.total.copy_(hidden) if self.forgets else self.total.add_(hidden))


@pytest.mark.parametrize("functional", [False, True])
def test_state_that_is_written_and_never_read_shows_on_the_second_call(functional):
    original = program(Accumulator(), X)
    same = lowering.verify(original, program(Accumulator(), X, functional=functional))
    assert same.ok and same.cases == ["the sample inputs", "a second call"]
    result = lowering.verify(original, program(Accumulator(forgets=True), X, functional=functional))
    assert {row.case for row in result.failures} == {"a second call"}


def test_a_result_kept_from_the_first_call_is_not_right_for_the_second():
    def fresh(self, x):
        return self.last.copy_(x.sin()) * 2

    def stale(self, x):
        return self.last.copy_(torch.where(self.last == 0, x.sin(), self.last)) * 2

    assert not lowering.verify(*(program(Function(each, last=torch.zeros(2, 4)), X) for each in (fresh, stale)))


@pytest.mark.parametrize("passes", [["offload:level=leaf"], ["shard:mesh=tp2", "partition"]])
def test_a_folder_is_called_twice(tmp_path, passes):
    source, faulty = (export(Accumulator(forgets), [X], tmp_path / f"{forgets}.pt2") for forgets in (False, True))
    assert "a second call" in lower(source, tmp_path / "right", *passes, verify=True).verification.cases
    lower(faulty, tmp_path / "wrong", *passes)
    assert {row.case for row in lowering.verify(source, tmp_path / "wrong").failures} == {"a second call"}
    stateless = Accumulator()
    stateless.forward = lambda x: stateless.second(stateless.first(x))
    del stateless.total
    assert "state that the original lacks" in str(lowering.verify(program(stateless, X), tmp_path / "right"))


def test_an_original_that_can_be_called_only_once_is_noted():
    def once(self, x):
        return x[self.position.add_(1)]

    original = program(Function(once, position=torch.zeros(1, dtype=torch.int64)), X)
    result = lowering.verify(original, original)
    assert result.ok and "fails on a second call" in result.notes[0]
