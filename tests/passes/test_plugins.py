import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import lowering
from lowering.ir import history
from lowering.passes import custom, options
from tests import forked
from tests.judge import as_pairs, judge, judge_module
from tests.programs import Function, command, export

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
OPS = """
import torch

@torch.library.custom_op("mylib::rotate", mutates_args=())
def rotate(z: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    return z * torch.polar(torch.ones_like(angle), angle)

rotate.register_fake(lambda z, angle: torch.empty_like(z))

if __name__ == "__main__":
    class Model(torch.nn.Module):
        def forward(self, z, angle):
            return rotate(z, angle)

    torch.export.save(torch.export.export(Model(), (torch.randn(3, dtype=torch.cfloat), torch.randn(3))), "rotate.pt2")
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which the package of docs/plugins.md is installed, beside a package that is broken."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name, text in re.findall(r"<!-- file: (\S+) -->\n```\w*\n(.*?)```", PAGE, re.DOTALL):
        (source / name).write_text(text)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    (site / "broken.py").write_text("print('loading broken')\nimport absent_library")
    (info := site / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entries = (
        "[lower_model.passes]\nbroken = broken:f\nprune = broken:f\n[lower_model.complex_rules]\nbroken = broken\n"
    )
    (info / "entry_points.txt").write_text(entries)
    return {"PYTHONPATH": str(site)}


def test_an_installed_pass_runs_with_its_options(installed, folder):
    gelu = torch.nn.functional.gelu
    export(lambda x: gelu(gelu(x) * 3), [torch.randn(50)], "in.pt2")
    result = forked.command("run", "in.pt2", "-o", "out.pt2", "-p", "tanh_gelu:limit=1", "--verify", env=installed)
    assert "tanh_gelu:limit=1 (lossy" in result.stdout and result.stderr == ""
    judge_module("out.pt2", lambda x: gelu(gelu(x, approximate="tanh") * 3), (torch.randn(50),), rtol=0, atol=1e-6)


def test_an_installed_rule_lowers_a_custom_op_beside_a_broken_one(installed, folder):
    Path("ops.py").write_text(OPS)
    assert forked.run(["python", "ops.py"]).returncode == 0
    line = ["run", "rotate.pt2", "-o", "out.pt2", "-p", "complex", "--import", "ops", "--verify", "--require", "real"]
    assert "mylib.rotate" in forked.command(*line, status=3).stderr
    assert "warning: the plug-in rules broken cannot be loaded" in forked.command(*line, env=installed).stdout
    z, angle = torch.randn(3, dtype=torch.cfloat), torch.randn(3)
    judge("out.pt2", [(as_pairs((z, angle)), {})], [as_pairs(z * torch.exp(1j * angle))])


def test_a_broken_plug_in_costs_only_itself(installed, folder):
    listing = forked.command("passes", env=installed)
    assert re.search(r"tanh_gelu +lossy +Compute the first", listing.stdout) and "broken" not in listing.stdout
    assert "No module named 'absent_library' (at broken.py:2)" in listing.stderr
    run = ["run", "mel.pt2", "-o", "out.pt2", "-p"]
    assert "broken cannot be loaded" in forked.command(*run, "broken", env=installed, status=2).stderr
    assert "did you mean tanh_gelu?" in forked.command(*run, "tanh_glu", env=installed, status=2).stderr
    for line in (
        [*run, "prune"],
        ["--help"],
        ["run", "--help"],
        ["inspect", "mel.pt2"],
        ["diff", "mel.pt2", "mel.pt2"],
    ):
        result = forked.command(*line, env=installed)
        assert "loading broken" not in result.stdout + result.stderr


def test_a_recipe_reaches_only_what_an_imported_module_defines(folder):
    Path("mine.py").write_text("from os import mkdir\nimport os\ndef _hidden(module): pass\n")
    for name in ("mine.mkdir", "mine.os.mkdir", "os.mkdir", "mine._hidden"):
        result = command("run", "mel.pt2", "-n", "--import", "mine.py", "-p", name, status=2)
        assert "there is no pass" in result.stderr


def test_the_parameters_of_a_function_are_its_options():
    def mine(module, count: int, mode: Literal["a", "b"] = "a", scale=1.5, names: "list[str] | None" = None, log=print):
        pass

    pass_class = custom.from_function(mine)
    step = options.build(pass_class, {"count": "2", "MODE": "B", "scale": "2", "names": "x+y"})
    assert vars(step) == {"count": 2, "mode": "b", "scale": 2.0, "names": ["x", "y"]}
    with pytest.raises(lowering.BadInput, match="mine needs count=N"):
        options.build(pass_class, {})
    with pytest.raises(ValueError, match="a pass named prune already"):
        lowering.graph_pass(name="prune")(mine)


def test_python_takes_functions_and_pass_objects_and_leaves_its_argument():
    def to_cosine(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    class ToCosine(PassBase):
        def call(self, module):
            to_cosine(module)
            return PassResult(module, True)

    x = torch.randn(4)
    exported = torch.export.export(Function(torch.sin), (x,))
    for step in (to_cosine, ToCosine, ToCosine()):
        torch.testing.assert_close(lowering.lower(exported, step, "prune").module()(x), x.cos())
    torch.testing.assert_close(exported.module()(x), x.sin())


def test_an_exception_of_a_function_is_not_our_bug(folder):
    def fails(module):
        return {}["key"]

    program = lowering.load("mel.pt2")
    with pytest.raises(lowering.CannotLower, match=r"fails: the function raised KeyError: 'key' \(at test_plugins.py:"):
        lowering.lower(program, "prune", fails)
    assert history.entries(program) == []
