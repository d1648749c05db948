"""Imports point one way, and work that needs no tensor maths does not wait for torch."""

import ast
import os
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from subprocess import run

import pytest

from lowering.passes import discovery, registry

ROOT = Path(__file__).parents[1]
# From the bottom up. A folder imports only itself and those below it.
LAYERS = [
    "__version__", "errors", "support", "archive", "ir", "analysis", "bridge", "rewrite", "authoring", "targets",
    "passes", "runtime", "tools", "driver", "api", "__init__", "lower_model_cli",
]  # fmt: skip
WITHOUT_TORCH = {*LAYERS[: LAYERS.index("bridge")], "driver", "lower_model_cli"}
PRIVATE_TO_TORCH = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")


@pytest.fixture(scope="module")
def modules():
    found = {}
    for folder, package in (("lowering", "lowering"), ("cli", "lower_model_cli")):
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            found[name] = list(ast.walk(ast.parse(path.read_text())))
    return found


@pytest.fixture(scope="module")
def imports(modules):
    """(importer, imported) for every import, be it inside a function or only for the type checker."""
    found = []
    for name, nodes in modules.items():
        for node in nodes:
            if isinstance(node, ast.Import):
                found += [(name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parents = [*(name.split(".")[: -node.level] if node.level else ()), *filter(None, [node.module])]
                found += [(name, ".".join([*parents, alias.name])) for alias in node.names]
    assert ("lowering.driver.pipeline", "lowering.passes.options") in found
    return found


def part(module):
    return module.removeprefix("lowering.").partition(".")[0]


def layer(module):
    return LAYERS.index(part(module))


def test_imports_point_down(imports):
    ours = [(name, used) for name, used in imports if used.startswith(("lowering.", "lower_model_cli"))]
    assert [(name, used) for name, used in ours if layer(used) > layer(name)] == []


def test_a_pass_imports_nothing_of_another(imports):
    among = [pair for pair in imports if all(module.startswith("lowering.passes.") for module in pair)]
    passes = set(registry.names())
    assert [(name, used) for name, used in among if used.split(".")[2] in passes - {name.split(".")[2]}] == []


def test_the_modules_that_passes_share_form_no_cycle(imports):
    shared = {f"lowering.passes.{name}" for name in set(discovery.module_names()) - set(registry.names())}
    sorter = TopologicalSorter()
    for name, used in imports:
        if name in shared:
            sorter.add(name, ".".join(used.split(".")[:3]))
    assert shared <= set(sorter.static_order())


def test_the_lower_layers_and_the_command_line_never_import_torch(imports):
    assert [name for name, used in imports if used.partition(".")[0] == "torch" and part(name) in WITHOUT_TORCH] == []


def test_only_the_bridge_uses_what_is_private_to_torch(modules, imports):
    attributes = [
        (name, ast.unparse(node))
        for name, nodes in modules.items()
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr.startswith("_")
    ]
    # An op whose name starts with an underscore is part of the file format.
    uses = [(name, used) for name, used in imports + attributes if PRIVATE_TO_TORCH.match(used)]
    uses = [(name, used) for name, used in uses if not used.startswith("torch.ops.")]
    assert uses and [(name, used) for name, used in uses if part(name) != "bridge"] == []


def test_only_the_command_line_prints(modules, imports):
    printers = {name for name, nodes in modules.items() for node in nodes if getattr(node, "id", None) == "print"}
    printers |= {name for name, used in imports if used.partition(".")[0] in ("rich", "typer")}
    assert set(map(part, printers)) == {"lower_model_cli"}


def imported_by(line, status=0, **environment):
    words = [sys.executable, "-X", "importtime", "-m", "lower_model_cli", *line.split()]
    result = run(words, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == status, result.stderr[-2000:]
    found = set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "lowering.errors" in found
    return found


@pytest.mark.parametrize("line", ["--help", "run --help", "--version"])
def test_help_imports_nothing_slow(line):
    slow = imported_by(line) & {"torch", "numpy", "rich", "pydantic", "msgspec", "lowering.ir"}
    assert slow <= ({"pydantic"} if line == "run --help" else set())  # Typer converts a command's options with it


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("passes", 0),
        ("inspect mel.pt2 --graph", 0),
        ("inspect llama.pt2 --blocks", 0),
        ("diff llama.pt2 mel.pt2", 1),
        ("weights llama.pt2 -o llama.safetensors", 0),
        ("run . --out-dir out -p prune --diff --report report.md", 0),
        ("run llama.pt2 -o out -p shard:mesh=tp2,plan=auto -p partition", 0),
        ("run llama.pt2 -o out -p offload", 0),
        ("run llama.pt2 -o out --require real,static,core-aten", 3),
        ("run mel.pt2 -o out -p complex -p decompose -p offload -p vision", 2),
    ],
)
def test_work_on_metadata_needs_no_torch(folder, line, status):
    assert not imported_by(line, status) & {"torch", "sympy"}


def test_completion_needs_no_torch():
    asked = {"COMP_WORDS": "lower-model run -p complex:", "COMP_CWORD": "3"}
    found = imported_by("", _LOWER_MODEL_COMPLETE="complete_bash", **asked)
    assert "lowering.passes.options" in found and "torch" not in found
