"""A seeded slice of `make survey`: models go through `--target`, then each back end's converter and runtime."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import blockers

ROOT = Path(__file__).parents[2]
BACKENDS = ["onnx", "executorch", "litert", "openvino", "coreml"]
# Of about 200 nodes or fewer, since converters take their time over each.
MIXTURES = ["granitemoe", "qwen2_moe"]
OTHERS = ["beit", "bloom", "dinov2", "hiera", "mamba2", "sam_vision_model", "segformer", "wavlm", "xlnet"]
SLICE = dict(zip(BACKENDS, zip(MIXTURES * 3, random.Random(0).sample(OTHERS, 5), strict=False), strict=True))
# It needs a range for float16, which no rewrite of an op gives: the tests of `precision` have it.
BEYOND_LEGALIZING = {"sentinel_mask"}


def survey(folder, *words):
    """Verdicts by model, and the process. Results are kept in `folder`, so none is from another run."""
    line = [sys.executable, "-m", "surveys.models", *words]
    result = subprocess.run(
        line, cwd=ROOT, env=os.environ | {"LOWER_MODEL_SURVEY": str(folder)}, capture_output=True, text=True
    )
    rows = [row for row in map(str.split, result.stdout.splitlines()) if row and row[0] in BACKENDS]
    return {name: verdict for _, name, verdict, *_ in rows}, result


@pytest.mark.parametrize("backend", BACKENDS)
def test_lowered_models_work_in_the_stock_converter(tmp_path, backend):
    blocked = [name for name, named in blockers.BACKENDS.items() if backend in named and name not in BEYOND_LEGALIZING]
    names = [*SLICE[backend], *blocked]
    verdicts, result = survey(tmp_path, "--backend", backend, *names)
    assert verdicts == dict.fromkeys(names, "ok"), result.stdout + result.stderr
    assert result.returncode == 0
