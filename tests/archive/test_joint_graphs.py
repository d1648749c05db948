"""A graph that holds its own backward pass. Stock PyTorch runs one through `graph_module`, and autograd judges it."""

import json

import pytest
import torch
from torch import nn
from torch.export.experimental import _export_forward_backward
from torch.export.graph_signature import OutputKind

import lowering
from lowering import runtime
from tests.archive.archives import MODEL, call, pack, unpack
from tests.programs import lower


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2)))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = torch.fft.fft(self.blocks(x)).abs()
        return y.square().mean(), y.detach()


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    """The file, an input, and what eager PyTorch makes of it."""
    torch.manual_seed(0)
    model, x = Model(), torch.randn(3, 4, requires_grad=True)
    program = _export_forward_backward(torch.export.export(model, (x,)))
    program.graph_signature.output_specs[-1].target = "x"  # export leaves a stale name, on which it cannot save
    path = tmp_path_factory.mktemp("joint") / "in.pt2"
    torch.export.save(program, path)
    loss, y = model(x)
    return path, x.detach(), [loss.detach(), y, *torch.autograd.grad(loss, [*model.parameters(), x])]


def test_a_plain_copy_keeps_every_member(joint, tmp_path):
    call("run", joint[0], "-o", tmp_path / "copy.pt2", status=0)
    assert unpack(tmp_path / "copy.pt2") == unpack(joint[0])


def test_inspect_names_the_loss_and_the_gradients(joint):
    outputs = json.loads(call("inspect", joint[0], "--json", status=0)[1])["signature"]
    roles = [(output.get("role"), output.get("of")) for output in outputs["outputs"]]
    assert roles[:3] == [("loss_output", None), (None, None), ("gradient_to_parameter", "blocks.0.0.weight")]
    assert (roles[-1], outputs["writes"]) == (("gradient_to_user_input", "x"), ["calls"])


@pytest.mark.parametrize(
    "passes", [["complex", "decompose:to=core", "fold", "prune"], ["qdq"], ["complex", "shard:mesh=tp2,plan=auto"]]
)
def test_a_lowered_graph_gives_the_gradients_of_autograd(passes, joint, tmp_path):
    path, x, expected = joint
    lower(path, tmp_path / "out.pt2", *passes, verify=True)
    before, after = torch.export.load(path), torch.export.load(tmp_path / "out.pt2")
    kinds = [[(spec.kind, spec.target) for spec in side.graph_signature.output_specs] for side in (before, after)]
    assert kinds[0] == kinds[1] and kinds[1][1][0] is OutputKind.LOSS_OUTPUT
    assert (after.call_spec, after.graph_signature.parameters) == (before.call_spec, before.graph_signature.parameters)
    stored = after.state_dict | after.constants
    with torch.no_grad():
        results = after.graph_module(*(stored.get(spec.target, x) for spec in after.graph_signature.input_specs))
    torch.testing.assert_close(list(results[1:]), expected)


def test_fold_leaves_the_parameters_that_are_trained(joint, tmp_path):
    assert "aten.permute.default" in {node.op for node in lowering.load(joint[0]).graph.walk()}
    report = lower(joint[0], tmp_path / "out.pt2", "fold")
    read = {value.name for value in lowering.load(tmp_path / "out.pt2").weight_inputs if value.is_used}
    assert sum(name.startswith("p_") for name in read) == 8, report
    assert "gradient of the input x" in call("run", joint[0], "-o", tmp_path / "o", "-p", "fold:bind=x", status=3)[2]


def test_stages_return_the_gradients_by_name(joint, tmp_path):
    path, x, expected = joint
    lower(path, tmp_path / "stages", "offload:max_bytes=200", verify=True)
    results, gradients = runtime.load(tmp_path / "stages")(x)
    assert list(gradients)[-2:] == ["gradient of blocks.1.2.bias", "gradient of input x"]
    torch.testing.assert_close([*results, *gradients.values()], expected)


def test_verify_and_diff_see_a_wrong_gradient(joint, tmp_path):
    members = unpack(joint[0])
    specs = [spec.get("gradient_to_parameter") for spec in members[MODEL]["graph_module"]["signature"]["output_specs"]]
    first, second = (spec for spec in specs if spec and spec["parameter_name"].endswith("0.weight"))
    first["parameter_name"], second["parameter_name"] = second["parameter_name"], first["parameter_name"]
    swapped = pack(members, tmp_path / "swapped.pt2")
    assert "gradient of blocks.0.0.weight" in call("verify", joint[0], swapped, status=1)[1]
    assert "gradient to parameter blocks.1.0.weight" in call("diff", joint[0], swapped, status=1)[1]
