"""What the tests of the `vision` pass share."""

import json
from collections import Counter

import torch

import fixtures
from fixtures import zoo
from tests.judge import judge
from tests.programs import document

DATA_DEPENDENT = {"item", "_local_scalar_dense", "nonzero", "unique_consecutive", "masked_select", "_assert_scalar"}
DATA_DEPENDENT |= {"sym_size", "sym_constrain_range", "sym_constrain_range_for_size", "_assert_async"}


def ops(path):
    names = []

    def note(entry):
        if isinstance(entry.get("target"), str) and entry["target"].startswith("torch.ops."):
            names.append(entry["target"].split(".")[3])
        return entry

    json.loads(json.dumps(document(path)), object_hook=note)
    return Counter(names)


def inputs(path):
    specs = document(path)["graph_module"]["signature"]["input_specs"]
    return [
        spec["constant_input"]["name"] if "constant_input" in spec else name_in(spec["user_input"]["arg"])
        for spec in specs
        if spec.keys() & {"user_input", "constant_input"}
    ]


def name_in(argument):
    ((kind, content),) = argument.items()
    return content.get("name", content.get("as_name")) if isinstance(content, dict) else kind


def assert_static(path):
    assert not DATA_DEPENDENT & ops(path).keys()
    assert "as_expr" not in json.dumps(document(path)) and not document(path)["range_constraints"]


def judge_tower(path, tower, pixels, grid, **constants):
    """The file takes the pixels alone, and gives on other pixels what the eager tower gives with its grid."""
    assert_static(path)
    other = torch.randn_like(pixels)
    with torch.no_grad():
        expected = zoo.tensors_in(tower(other, torch.as_tensor(grid), **constants))
    judge(path, [((other,), {})], [expected], atol=2e-5, rtol=1e-4)


def zoo_tower(name):
    """The eager tower of a fixture, and its sample pixels."""
    fixtures.path(name)
    tower, (pixels, _), _, _ = zoo.REGISTRY[name]()
    return tower, pixels
