"""`torch.vmap` is exported as calls of Python functions, as in the attention masks of transformers."""

import pytest
import torch
from torch import nn

import lowering
from lowering.bridge.interpreter import Interpreter, RunError
from lowering.ir import targets
from lowering.tools.inspection import Request, inspect
from tests.programs import export, lower

X = torch.linspace(-2, 3, 12).view(3, 4)


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        mask = torch.vmap(torch.vmap(lambda q, k: q >= k, (None, 0)), (0, None))(x[0], x[:, 1])
        return torch.vmap(lambda row: self.second(self.first(row)) * row.sum(), in_dims=1)(x.T).T * mask


def test_it_runs_as_in_eager_and_a_change_inside_it_is_found(tmp_path):
    model = Mapped()
    path = export(model, [X], tmp_path / "a.pt2")
    torch.testing.assert_close(Interpreter().run(lowering.load(path), [X]).outputs, [model(X)])
    assert lower(path, tmp_path / "b.pt2", "cast:storage=float16", verify=True).verification
    model.second.bias.data += 1e-3
    assert not lowering.verify(path, export(model, [X], tmp_path / "c.pt2"))
    found = inspect(path, Request()).to_json()
    assert [obstacle["what"].partition(" (")[0] for obstacle in found["obstacles"]["items"]] == [
        "3 calls of torch.vmap"
    ]
    assert not found["warnings"]
    with pytest.raises(lowering.CannotLower, match=r"a stage would end inside torch\.vmap"):
        lower(path, tmp_path / "stages", "offload:level=leaf")


@pytest.mark.parametrize("dropped", [targets.OPENS_VMAP, targets.CLOSES_VMAP])
def test_an_unbalanced_graph_fails_and_leaves_no_vmap_open(dropped, tmp_path):
    program = lowering.load(export(Mapped(), [X], tmp_path / "a.pt2"))
    program.graph.remove(next(node for node in program.graph if node.op == dropped))
    with pytest.raises(RunError):
        Interpreter().run(program, [X])
    torch.rand(1)  # an open vmap forbids it
