"""What programs written against a release rely on: public names, flags, options of passes, and keys of JSON."""

import inspect
import json
import re

import lowering
from tests import forked

# Each is run in a folder that holds the stored files.
COMMANDS = {
    "run": "run stack.pt2 -o out.pt2 --recipe recipe.toml --require real --diff",
    "run fold": "run stack.pt2 -o out.pt2 -p decompose:to=functional -p fold",
    "run qdq": "run quantized.pt2 -o out.pt2 -p qdq:mode=fold",
    "run vision": "run tower.pt2 -o out.pt2 -p vision:inputs=grid.safetensors",
    "run partition": "run real.pt2 -o out_ranks -p shard:plan=plan.toml -p partition",
    "run offload": "run real.pt2 -o out_stages -p offload",
    "run batch": "run stack.pt2 --out-dir batch -p prune",
    "run refused": "run stack.pt2 -o out.pt2 --require real",
    "run misused": "run stack.pt2 -o out.pt2 -p nothing",
    "inspect": "inspect stack.pt2 --blocks --check",
    "inspect history": "inspect lowered.pt2",
    "inspect qdq": "inspect folded.pt2 --qparams",
    "inspect shard": "inspect sharded.pt2",
    "inspect vision": "inspect bound.pt2",
    "inspect folder": "inspect stages",
    "diff": "diff stack.pt2 lowered.pt2",
    "verify": "verify stack.pt2 lowered.pt2",
    "verify mismatch": "verify real.pt2 lowered.pt2 --atol 0 --rtol 0",
    "passes": "passes",
    "grid": "grid 1x2x2 --merge 2 --window 4 --patch 2 --side 3 -o out.safetensors",
    "weights": "weights stack.pt2 -o out.safetensors",
}


def typed_keys(document, path=""):
    """The path of each key, with the kind of value under it. Op counts are keyed by data, not by the format."""
    if isinstance(document, list):
        return {key for entry in document for key in typed_keys(entry, f"{path}[]")}
    if not isinstance(document, dict) or path.endswith(".ops"):
        return set()
    keys = set()
    for key, value in document.items():
        keys |= {f"{path}.{key}", *typed_keys(value, f"{path}.{key}")}
        if value is not None:
            keys.add(f"{path}.{key}: {'number' if type(value) in (int, float) else type(value).__name__}")
    return keys


def answer(name, folder):
    result = forked.run(["lower-model", *COMMANDS[name].split(), "--json"], cwd=folder)
    return {"status": result.returncode, "keys": sorted(typed_keys(json.loads(result.stdout)))}


def flags(command):
    options = forked.command(command, "--help").stdout.partition("Options:")[2]
    return sorted(set(re.findall(r"(?<![\w-])--?[a-zA-Z][a-z-]*", " ".join(re.findall(r"^  (-.*?)  ", options, re.M)))))


def pass_options():
    listed = json.loads(forked.command("passes", "--json").stdout)["passes"]
    return {entry["name"]: sorted(option["name"] for option in entry["options"]) for entry in listed}


def parameters():
    """For each public function, the name and kind of each parameter, and whether it may be left out."""
    public = {name: getattr(lowering, name) for name in lowering.__all__} | {"runtime.load": lowering.runtime.load}
    return {
        name: [
            [formal.name, formal.kind.name, formal.default is not formal.empty or "VAR_" in formal.kind.name]
            for formal in (inspect.signature(found).parameters.values() if inspect.isfunction(found) else ())
        ]
        for name, found in public.items()
    }
