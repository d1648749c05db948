"""State that is threaded by hand through stock PyTorch or ONNX Runtime gives what the eager module does."""

import copy

import pytest
import torch
from torch import nn

from lowering.errors import CannotLower
from lowering.targets import reading
from tests.programs import command, command_json, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("cache", torch.randn(6, 4))
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("table", torch.randn(4))

    def forward(self, x):
        self.cache.index_copy_(0, self.place, self.layer(x))
        self.place.add_(1)
        return self.cache.sum(0) * self.table


@pytest.fixture
def model():
    module = Running()
    export(copy.deepcopy(module), [torch.randn(1, 4)], "in.pt2")
    return module


@torch.no_grad()
def test_the_samples_hold_the_first_state_and_each_call_returns_the_next(model):
    report = lower("in.pt2", "out.pt2", "stateless", verify=True)
    assert sorted(report.passes[0].changes.data["state"]) == ["cache", "place"]
    program = torch.export.load("out.pt2")
    assert set(program.state_dict) == {"layer.weight", "layer.bias", "table"}
    module, state = program.module(), program.example_inputs[1]["state"]
    for x in torch.randn(4, 1, 4):
        before = copy.deepcopy(state)
        output, after = module(x, state=state)
        torch.testing.assert_close(state, before)
        torch.testing.assert_close((output, state := after), (model(x), {"cache": model.cache, "place": model.place}))


@torch.no_grad()
def test_state_that_is_not_chosen_stays_inside(model):
    lower("in.pt2", "out.pt2", "stateless:only=cache", verify=True)
    program = torch.export.load("out.pt2")
    module, state = program.module(), program.example_inputs[1]["state"]
    for x in torch.randn(3, 1, 4):
        output, state = module(x, state=state)
        torch.testing.assert_close((output, state), (model(x), {"cache": model.cache}))


def test_verify_finds_state_that_goes_wrong_only_in_a_later_call(model):
    class Stuck(Running):
        def forward(self, x):
            result = super().forward(x)
            self.place.clamp_(max=1)
            return result

    stuck = Stuck()
    stuck.load_state_dict(model.state_dict())
    lower(export(stuck, [torch.randn(1, 4)], "stuck.pt2"), "out.pt2", "stateless")
    command("verify", "in.pt2", "out.pt2", status=1)


def test_a_program_without_state_keeps_its_signature():
    report = lower(export(nn.Linear(2, 2), [torch.ones(2)], "in.pt2"), "out.pt2", "stateless")
    assert report.after.inputs == report.before.inputs
    assert "signature stays" in report.passes[0].changes.warnings[0]


def test_an_argument_of_the_same_name_is_refused():
    class Clashing(Running):
        def forward(self, state):
            return super().forward(state)

    with pytest.raises(CannotLower, match="called state already"):
        lower(export(Clashing(), [torch.randn(1, 4)], "in.pt2"), "out.pt2", "stateless")


def test_a_target_that_keeps_state_does_not_get_the_pass(model):
    report = lower("in.pt2", "out.pt2", target=reading.find("executorch"))
    assert "stateless" not in [step.name for step in report.passes]


@torch.no_grad()
def test_onnx_runtime_gets_the_state_as_inputs_and_the_run_says_so(model):
    import onnxruntime

    report = command_json("run", "in.pt2", "-o", "out.onnx", "--verify")
    assert "stateless" in [step["name"] for step in report["passes"]]
    session = onnxruntime.InferenceSession("out.onnx", providers=["CPUExecutionProvider"])
    names = [formal.name for formal in session.get_inputs()]
    state = [getattr(model, name.removeprefix("state_")).numpy().copy() for name in names[1:]]
    for x in torch.randn(3, 1, 4):
        output, *state = session.run(None, dict(zip(names, [x.numpy(), *state], strict=True)))
        torch.testing.assert_close(torch.from_numpy(output), model(x))
