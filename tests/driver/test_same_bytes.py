"""The same input and passes give the same bytes, whatever the process, its past and the paths."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import fixtures
from lowering.passes import registry
from tests.programs import export

RUNS = [
    "llama4_text_dyn complex fold cast shard:mesh=tp2,plan=auto partition",
    "llama4_text complex decompose offload",
    "mmaudio_mel complex",
    "qwen2_5_vl_pre vision",
    "q_llama_static prune qdq:mode=fold",
    "llama shard:mesh=tp2,plan={plan}",
    "llama extract:module=lm.model.layers.1 legalize:target=coreml,max_rank=4",
    "meta attach:weights=../weights.safetensors",
    "llama4_text_dyn specialize:shapes=input_ids:2x5",
    "llama_cached stateless tune:target=executorch",
]
# A pass that needs no special input or option needs no line above.
NAMED = {word.partition(":")[0] for run in RUNS for word in run.split()[1:]}
RUNS += [f"llama {name}" for name in registry.names() if name not in NAMED]
SCRIPT = """
import json, sys
from lower_model_cli.main import execute

sys.exit(max(map(execute, json.loads(sys.argv[1]))))
"""


def lower_all(folder, runs, hash_seed):
    folder.mkdir()
    plan = shutil.copy(Path(fixtures.__file__).parent / "make" / "plan.toml", folder)
    lines = []
    for name, *passes in map(str.split, runs):
        source = shutil.copy(
            folder.parent / "meta.pt2" if name == "meta" else fixtures.path(name),
            folder / f"{folder.name}-{len(lines)}.pt2",
        )
        steps = [f"--pass={step.format(plan=plan)}" for step in passes]
        output = folder / "out" / f"{name}-{passes[0].partition(':')[0]}"
        lines.append(["run", str(source), "-o", str(output), "--quiet", *steps])
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(lines)], env=environment, cwd=folder, check=True)
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}


def test_every_pass_gives_the_same_bytes_twice(tmp_path):
    assert {word.partition(":")[0] for run in RUNS for word in run.split()[1:]} == set(registry.names())
    save_file(torch.nn.Linear(3, 2).state_dict(), tmp_path / "weights.safetensors")
    export(torch.nn.Linear(3, 2, device="meta"), [torch.ones(1, 3, device="meta")], tmp_path / "meta.pt2")
    # In the other order, each run finds other rules already traced.
    first, second = lower_all(tmp_path / "one", RUNS, "1"), lower_all(tmp_path / "another", RUNS[::-1], "2")
    assert first.keys() == second.keys() and len(first) > len(RUNS)
    assert [path for path in first if first[path] != second[path]] == []
