"""Write the fixture of the installed PyTorch release: python tests/files/releases/make.py"""

from pathlib import Path

import torch


class Model(torch.nn.Module):
    """Weights, a written buffer, a constant, complex values, a subgraph, a dynamic batch and a keyword input."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        with torch.no_grad():
            for position, parameter in enumerate(self.parameters(), 1):
                parameter.copy_(torch.arange(parameter.numel()).mul(position).sin().view_as(parameter))
        self.register_buffer("calls", torch.zeros(()))
        self.turns = torch.polar(torch.ones(2), torch.tensor([0.5, 2.0]))

    def forward(self, x, *, shift):
        self.calls.add_(1)
        for layer in self.layers:
            x = layer(x).clamp(max=torch.inf)
        x = torch.view_as_real(torch.view_as_complex(x.unflatten(1, (2, 2))) * self.turns).flatten(1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + shift


if __name__ == "__main__":
    sample, shapes = {"shift": torch.ones(4)}, {"x": {0: torch.export.Dim.DYNAMIC}, "shift": None}
    program = torch.export.export(Model(), (torch.ones(3, 4),), sample, dynamic_shapes=shapes)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds paths of this machine
    torch.export.save(program, Path(__file__).with_name(f"torch-{torch.__version__.partition('+')[0]}.pt2"))
