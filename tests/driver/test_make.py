"""The example Makefile and depfiles, judged by GNU make."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import fixtures
from lowering.driver import depfile
from lowering.errors import BadInput

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "fixtures" / "make"


def make(*words, status=0):
    result = subprocess.run(["make", *words], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def built(result):
    return sorted(line.split()[4] for line in result.stdout.splitlines() if line.startswith("lower-model run"))


def age(folder):
    """Move every file into the past, so that what is written next is newer on any file system."""
    for path in folder.rglob("*"):
        os.utime(path, ns=(then := path.stat().st_mtime_ns - 10**10, then))


def test_the_example_builds_what_is_out_of_date_and_a_failure_leaves_no_target(folder, on_path):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    os.renames("llama.pt2", "models/a.pt2")
    shutil.copy(fixtures.path("llama"), "models/b.pt2")
    both = ["build/a.pt2", "build/b.pt2"]
    first = make("-j2")
    assert built(first) == both and first.stderr == ""
    assert built(make("-j2")) == []

    age(folder)
    Path("plan.toml").touch()
    assert built(make("-j2")) == both

    age(folder)
    earlier = Path("build/a.pt2").read_bytes()
    for name in ("a", "c"):
        Path(f"models/{name}.pt2").write_text("not a zip")
    for _ in range(2):
        failed = make("-k", status=2)
        assert built(failed) == ["build/a.pt2", "build/c.pt2"] and "error: models/c.pt2" in failed.stderr
    assert Path("build/a.pt2").read_bytes() == earlier and not Path("build/c.pt2").exists()

    os.rename("plan.toml", "renamed.toml")
    Path("recipe.toml").write_text(Path("recipe.toml").read_text().replace("plan.toml", "renamed.toml"))
    make("build/b.pt2")
    assert "renamed.toml" in Path("build/b.pt2.d").read_text()


def test_the_docs_show_the_example():
    page = (ROOT / "docs" / "make.md").read_text()
    for name in ("Makefile", "recipe.toml", "plan.toml"):
        assert f"\n{(EXAMPLE / name).read_text()}```" in page


NAMES = [
    *("a b", "a#b", "a:b", "a=b", "100%", "a*", "a[1]", "$HOME", "$(error no).x", "語'\"", "include", "export"),
    *("a]b", "]a[", "a;b", "a|b", "a\\b", "a\\", "a\\ b", "a\\#;*", "a\\%", "a\tb", "a ", "a&", "~root", "a)", "(a)"),
]


@pytest.mark.parametrize("role", ["plan", "target"])
@pytest.mark.parametrize("name", NAMES)
def test_make_reads_a_name_in_a_depfile_as_that_name(empty_folder, name, role):
    source, plan, target = Path("in(1"), Path(name if role == "plan" else "p"), Path(name if role == "target" else "t")
    Path("Makefile").write_text(depfile.text({target: [source, plan]}).replace("\n", "\n\t@true\n", 1))
    for path in (source, plan, target):
        path.touch()
    age(empty_folder)
    # A goal with = in it would be an assignment on make's command line, so a second depfile names it.
    Path("goal.mk").write_text(depfile.text({Path("goal"): [target]}) + "include Makefile\n")
    make("-q", "-f", "goal.mk", "goal")
    plan.touch()
    make("-q", "-f", "goal.mk", "goal", status=1)
    plan.unlink()
    make("-q", "-f", "goal.mk", "goal", status=1)


@pytest.mark.parametrize("name", ["a\nb", "lib(member)", ".PHONY", "100%[1]"])
def test_a_target_that_make_cannot_spell_is_refused(name):
    with pytest.raises(BadInput, match="no way to spell"):
        depfile.text({Path(name): [Path("in.pt2")]})
