import json
import os
from pathlib import Path

import pytest

from lowering.driver import recipe
from lowering.errors import BadInput
from lowering.passes import options, registry
from tests import forked
from tests.programs import command, command_json

pytestmark = pytest.mark.usefixtures("folder")
TABLES = """\
version = 1
verify = true
require = ["real", "core_aten"]

[[passes]]
name = "Complex"
truncate-double = true
only = ["@attention", "a+b"]

[[passes]]
name = "cast"
storage = "BFloat16"
"""
INLINE = {
    "version": 1.0,
    "atol": None,
    "Verify": "yes",
    "require": "real, Core-ATen",
    "passes": [{"name": "complex:truncate_double", "only": ["@attention", "a+b"]}, "cast:storage=torch.bfloat16"],
}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("r.toml", TABLES.encode()),
        ("r.toml", TABLES.replace("\n", "\r\n").encode("utf-16")),
        ("r.json", json.dumps(INLINE).encode("utf-8-sig")),
    ],
    ids=["toml", "windows", "json"],
)
def test_the_forms_of_a_recipe_read_the_same(name, data):
    Path(name).write_bytes(data)
    found = recipe.read(Path(name))
    assert (found.verify, found.require) == (True, ("real", "core-aten"))
    first, second = found.passes
    assert (first.truncate_double, first.only) == (True, ("@attention", "a+b"))
    assert options.spell(second) == "cast:storage=bfloat16"


def test_letter_case_does_not_reach_the_history():
    assert options.spell(registry.parse("Vision:GRID=1X6X10")) == "vision:grid=1x6x10"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("verfy = true", "r.toml:1: a recipe has no key 'verfy'\n  hint: did you mean verify?"),
        ("\n[[pass]]\nname = 'prune'", "r.toml:2: a recipe has no key 'pass'\n  hint: did you mean passes?"),
        ("[complex]\nio = 'keep'", '[[passes]] with name = "complex"'),
        ("passes = [\n'prune',\n'compelx']", "r.toml:3: there is no pass 'compelx'\n  hint: did you mean complex?"),
        (
            "[[passes]]\nname = 'complex'\nio = 'keep'\n[[passes]]\nname = 'complex'\nio = 'kep'",
            "r.toml:6: complex: io takes real | keep, not 'kep'",
        ),
        ("[[passes]]\nname = 'prune'\nverify = true", "move it above the first [[passes]]"),
        ("[[passes]]\nnmae = 'prune'", "r.toml:2: pass 1 has no name"),
        ("future = 1\nversion = 2", "r.toml:2: the recipe is of version 2"),
        ("passes = []\natol = -1", "r.toml:2: atol cannot be negative"),
        ("passes = []\nverify = [1]", "r.toml:2: verify takes true | false"),
        ("passes = []\nrequire = ['reel']", "r.toml:2: there is no requirement 'reel'"),
        ("passes = []\nPasses = []", "passes is given twice"),
        ("", "has no passes"),
    ],
)
def test_a_fault_is_named_with_its_line(text, message):
    Path("r.toml").write_text(text)
    with pytest.raises(BadInput) as error:
        recipe.read(Path("r.toml"))
    assert message in str(error.value)


def test_paths_are_relative_to_the_recipe_and_reach_the_depfile():
    os.makedirs("recipes/data")
    Path("recipes/data/note.txt").write_text("from the recipe's folder")
    Path("recipes/r.toml").write_text("[[passes]]\nname = 'mine.show'\nfile = 'data\\note.txt'")
    Path("mine.py").write_text("from pathlib import Path\ndef show(module, file: Path): print(file.read_text())")
    line = "run mel.pt2 -o out.pt2 --import mine.py --recipe recipes/r.toml --depfile out.d"
    result = forked.command(*line.split())
    assert "from the recipe's folder" in result.stderr and "mine.show:file=note.txt" in result.stdout
    assert Path("out.d").read_text().startswith("out.pt2: mel.pt2 mine.py recipes/r.toml recipes/data/note.txt\n")


def test_the_command_line_adds_passes_and_overrides_settings():
    Path("r.toml").write_text("verify = true\nrequire = ['static']\npasses = ['prune']")
    report = command_json(
        "run", "llama.pt2", "-n", "--recipe", "r.toml", "-p", "complex", "--no-verify", "--require=real"
    )
    assert [entry["name"] for entry in report["passes"]] == ["prune", "complex"]
    assert (report["verification"], report["requirements"]) == (None, ["static", "real"])
    assert "this run reads it" in command("run", "mel.pt2", "-o", "r.toml", "--recipe", "r.toml", status=2).stderr


@pytest.mark.parametrize(
    ("given", "count"),
    [("0", 0), ("+5", 5), ("1_000", 1000), (1e6, 10**6), ("64kB", 64000), ("1.5 mb", 1500000), ("2GiB", 2 << 30)],
)
def test_a_size_may_have_a_unit_in_a_flag_and_in_a_recipe(tmp_path, given, count):
    (tmp_path / "r.toml").write_text(f'[[passes]]\nname = "fold"\nmax_bytes = {given!r}')
    (step,) = recipe.read(tmp_path / "r.toml").passes
    assert step == registry.parse(f"fold:max_bytes={given}") and step.max_bytes == count


@pytest.mark.parametrize("given", ["lots", "MB", "-1", "-1MB", "1XB", "1e999GB", "nan", "true"])
def test_what_is_no_size_is_refused(given):
    with pytest.raises(BadInput, match="max_bytes"):
        registry.parse(f"fold:max_bytes={given}")
