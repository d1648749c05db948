"""Passes declare traits and are found by them: none names another, and no list names them all."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fixtures
import lowering
from lowering.analysis.sharding import record
from lowering.driver import job, planning
from lowering.ir import bundle, history
from lowering.passes import custom, options, registry
from lowering.passes.base import Phase

SOURCE = Path(lowering.__file__).parent
NEW_PASS = '''
from dataclasses import dataclass
from lowering.passes.base import Changes, Fidelity, Obstacle, Pass, Phase, Trait

@dataclass(frozen=True)
class Widen(Pass):
    """Stand for a new pass."""

    name = "widen"
    fidelity = Fidelity.EXACT
    phase = Phase.BIND
    traits = (Trait.REWRITES, Trait.ADDS_VALUES)

    def apply(self, program):
        return Changes("widened nothing")

    @classmethod
    def obstacles(cls, program):
        return [Obstacle("a narrow value", cls.name)]
'''
WITH_NEW_PASS = """
import json, sys
import lowering.passes
lowering.passes.__path__.append("more")
from lower_model_cli.main import execute

print([execute(line.split()) for line in json.loads(sys.argv[1])])
"""


def strings_in(path):
    files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


@pytest.mark.parametrize("name", registry.names())
def test_a_pass_does_not_name_another(name):
    own_words = {word for option in options.options_of(registry.find(name)).values() for word in option.choices}
    assert strings_in(SOURCE / "passes" / name) & set(registry.names()) - own_words == {name}


@pytest.mark.parametrize("folder", ["driver", "tools/inspection", "tools/verification"])
def test_the_driver_and_the_tools_name_no_pass(folder):
    assert strings_in(SOURCE / folder) & set(registry.names()) <= set(bundle.KINDS)  # the formats of a folder


def test_a_new_pass_is_one_module(folder):
    Path("more").mkdir()
    Path("more/widen.py").write_text(NEW_PASS)
    Path("more/shared.py").write_text("from lowering.passes.widen import Widen\n")
    run = "run mel.pt2 -o out.pt2 -p"
    lines = ["passes", "inspect mel.pt2", f"{run} widen", f"{run} shard -p widen", f"{run} qdq:mode=fold -p widen"]
    words = [sys.executable, "-c", WITH_NEW_PASS, json.dumps([*lines, f"{run} shared"])]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.stdout.endswith("[0, 0, 0, 2, 2, 2]\n"), result.stderr
    for text in ("Stand for a new pass.", "-p widen -p complex", "widened nothing"):
        assert text in result.stdout
    for text in ("widen cannot follow shard: it adds values", "widen would change the graph", "no pass 'shared'"):
        assert text in result.stderr


def test_a_plug_in_is_held_to_the_traits_that_it_declares(folder, monkeypatch):
    monkeypatch.setattr(custom, "_declared", {})

    @lowering.graph_pass(traits=["changes_shapes"])
    def pads(module):
        pass

    @lowering.graph_pass
    def undeclared(module):
        pass

    for step in (pads, "pads"):
        with pytest.raises(lowering.BadInput, match="pads cannot follow shard: it changes the shapes"):
            lowering.lower("llama.pt2", "shard:mesh=tp2", step)
        with pytest.raises(lowering.BadInput, match="pads would change the graph under the records"):
            lowering.lower("llama.pt2", "qdq:mode=fold", step)
    sharded = lowering.lower("llama.pt2", "qdq:mode=fold", "shard:mesh=tp2", undeclared)
    with pytest.raises(lowering.CannotLower, match="the program is sharded, and it changes the shapes"):
        lowering.lower(sharded, pads)
    with pytest.raises(ValueError, match="'fast' is not a trait; there are rewrites, adds_values"):
        lowering.graph_pass(traits=["fast"])


def test_an_option_may_have_the_name_of_a_declaration(folder):
    seen = []

    def mine(module, traits: str = "folds", phase: int = 3):
        seen.append((traits, phase))

    pass_class = custom.from_function(mine)
    assert (pass_class.traits, pass_class.phase) == ((), Phase.OPS)
    step = options.build(pass_class, {"phase": "4"})
    assert options.spell(step) == "mine:phase=4"
    lowering.lower("llama.pt2", "shard:mesh=tp2", step)
    assert seen == [("folds", 4)]


def function_named(name, edit=lambda module: None):
    def function(module):
        edit(module)

    function.__name__ = name
    return function


@pytest.mark.parametrize("name", [*registry.names(), "Prune"])
def test_a_function_with_the_name_of_a_built_in_pass_is_named_with_its_module(name):
    assert custom.from_function(function_named(name)).name == f"{__name__}.{name}"


def test_a_function_named_shard_leaves_no_value_without_a_placement(folder):
    def negate_twice(module):
        [output] = module.graph.find_nodes(op="output")
        with module.graph.inserting_before(output):
            old = new = output.args[0][0]
            for _ in range(2):
                new = module.graph.call_function(torch.ops.aten.neg.default, (new,))
        output.replace_input_with(old, new)

    result = lowering.lower("llama.pt2", "shard:mesh=tp2,plan=auto", function_named("shard", negate_twice))
    assert not record.unplaced(result)
    assert history.passes_of(history.entries(result)[0])[1] == f"{__name__}.shard"


def test_a_function_named_like_a_pass_may_stand_where_that_pass_may_not(folder):
    lowering.lower("llama.pt2", "qdq:mode=fold", "shard:mesh=tp2", function_named("cast"))


def test_verify_does_not_replay_a_built_in_pass_for_a_function_of_its_name():
    source = fixtures.path("llama")
    result = lowering.verify(source, lowering.lower(source, function_named("cast"), "cast:storage=float16"))
    assert result, str(result)
    assert [stage.passes for stage in result.stages] == [[f"{__name__}.cast"]]


def test_dump_after_tells_a_function_from_the_pass_of_its_name(folder):
    passes = (options.build(custom.from_function(function_named("prune")), {}), registry.parse("prune"))
    both = job.Job(Path("mel.pt2"), Path("out.pt2"), dump_after=("prune",), passes=passes)
    planning.check([both], [], [])
    assert both.dumps == [Path("out.after-prune.pt2")]
