"""The bound of a lossy pass excuses no other pass."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lowering
from lowering.api import _as_pass
from lowering.driver import job
from tests.programs import export, lower
from tests.tools.verification.models import program, with_op_after

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))


def one_percent_off(module):
    node = next(node for node in module.graph.nodes if node.target is torch.ops.aten.tanh.default)
    with module.graph.inserting_after(node):
        scaled = module.graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.01))
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)


def harmless(module):
    return None


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return export(layers(), [X], tmp_path_factory.mktemp("stages") / "a.pt2")


def run(source, destination, *passes, **options):
    return job.run(job.Job(source, destination, passes=tuple(map(_as_pass, passes)), **options))


@pytest.mark.parametrize("last", [(), ("offload:level=leaf",)])
@pytest.mark.parametrize("order", [("cast", one_percent_off), (one_percent_off, "cast")])
def test_a_faulty_pass_is_found_before_or_after_a_lossy_one(source, tmp_path, order, last):
    with pytest.raises(job.Unverified, match="across one_percent_off"):
        run(source, tmp_path / "b", *order, *last, verify=True)
    assert not (tmp_path / "b").exists()
    run(source, tmp_path / "b", *order, *last)
    assert "across one_percent_off" in str(lowering.verify(source, tmp_path / "b"))


def test_right_passes_around_a_lossy_one_are_each_checked(source, tmp_path):
    passes = (harmless, "prune", "cast", "decompose:to=core")
    stages = run(source, tmp_path / "b.pt2", *passes, verify=True).verification.to_json()["stages"]
    assert [(stage["passes"], bool(stage["error_bound"])) for stage in stages] == [
        (["harmless", "prune"], False),
        (["cast"], True),
        (["decompose"], False),
    ]
    for pair in ((source, tmp_path / "b.pt2"), (tmp_path / "b.pt2", source)):
        result = lowering.verify(*pair)
        assert result.ok and len(result.stages) == 3 and not result.notes


def test_a_fault_is_found_in_a_later_run_or_outside_any(source):
    cast = lowering.lower(source, "cast")
    assert lowering.verify(source, cast)
    assert not lowering.verify(source, lowering.lower(cast, one_percent_off))
    assert "after the lossy pass" in str(
        lowering.verify(source, with_op_after(cast, "tanh", "aten.mul.Tensor", other=1.01))
    )


def test_one_lossy_pass_does_not_lend_its_bound_to_another(source, tmp_path):
    @lowering.graph_pass(error_bound=0.001)
    def understated(module):
        one_percent_off(module)

    with pytest.raises(job.Unverified, match="across understated"):
        run(source, tmp_path / "b.pt2", "cast", understated, verify=True)


def test_a_history_runs_no_plug_in_and_the_result_says_what_that_leaves_open(source):
    calls = []

    @lowering.graph_pass(error_bound=0.05)
    def counted(module):
        calls.append(module)

    result = lowering.verify(source, lowering.lower(source, counted, "prune"))
    assert result.ok and len(calls) == 1 and "its bound covers the others too" in result.notes[0]


def test_a_cast_of_other_weights_is_held_to_the_bound_and_noted(source):
    nearly = layers()
    with torch.no_grad():
        nearly[0].weight += 1e-3 * torch.randn(32, 32)
    result = lowering.verify(source, lowering.lower(program(nearly, X), "cast"))
    assert result.ok and "rounds other weights" in result.notes[0]


def test_given_inputs_follow_a_signature_that_a_pass_changed(tmp_path):
    z = torch.randn(6, dtype=torch.complex128)
    source = export(lambda z: torch.fft.fft(z).abs(), [z], tmp_path / "a.pt2")
    save_file({"args_0": torch.view_as_real(z * 2)}, tmp_path / "in.safetensors")
    passes = ("complex:truncate_double=true", "decompose:to=core")
    report = lower(source, tmp_path / "b.pt2", *passes, verify=True, inputs=tmp_path / "in.safetensors")
    assert [stage.ok for stage in report.verification.stages] == [True, True]
