import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
import typer

ROOT = Path(__file__).parents[1]


def test_a_built_wheel_gives_a_working_command_outside_the_checkout(folder):
    for name in ("cli", "lowering"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-index", "--no-deps"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "./source"], check=True)
    shutil.rmtree("source")
    (wheel,) = folder.glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    suffixes = (".py", ".typed", ".txt", ".toml")
    files = [file for name in ("cli", "lowering") for file in (ROOT / name).rglob("*") if file.suffix in suffixes]
    assert shipped == {str(file.relative_to(ROOT)).replace("cli/", "lower_model_cli/", 1) for file in files}

    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", "site", wheel], check=True)
    # With -S no .pth file is read, so the libraries are there and the checkout is not.
    libraries = [str(Path(module.__file__).parents[1]) for module in (torch, typer)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "site"), *libraries])}
    Path("where.py").write_text("import lowering, lower_model_cli\nprint(lowering.__file__, lower_model_cli.__file__)")
    line = "site/bin/lower-model run llama.pt2 -o out.pt2 -p prune --verify --import where.py"
    result = subprocess.run([sys.executable, "-S", *line.split()], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "bit for bit" in result.stdout
    assert [Path(file).parents[1] for file in result.stderr.split()] == [folder / "site"] * 2
