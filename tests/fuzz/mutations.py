"""Change JSON a little, so that it gets past the first checks and reaches the deeper ones."""

import copy
import itertools
import json
import os
from collections import defaultdict
from random import Random

from hypothesis import Phase, settings
from hypothesis import strategies as st

_SEEDS = defaultdict(itertools.count)
ODD = [None, True, False, 0, 1, -1, 2, 7, 2**63, 1.5, "", "x", "é\n", "NaN", [], [[]], [0], ["x"], {}, {"x": 0}]
ARGUMENTS = [
    *({"as_int": number} for number in (0, 1, -1, 3, 2**62)),
    *({"as_ints": numbers} for numbers in ([], [0], [-1, -1])),
    *({"as_tensor": {"name": "x"}}, {"as_tensors": []}, {"as_none": True}, {"as_string": "x"}, {"as_float": "NaN"}),
    *({"as_scalar_type": 99}, {"as_bool": True}, {"as_novel": 1}, {"as_operator": "torch.ops.aten.sin.default"}),
    {"as_expr": {"expr_str": "Symbol('u5', integer=True)", "hint": None}},
    {"as_expr": {"expr_str": "FloorDiv(Symbol('s77', positive=True, integer=True), Integer(0))", "hint": None}},
]


def examples(share):
    """`make fuzz` sets FUZZ_EXAMPLES. A slow test takes a small share of them."""
    count = max(int(int(os.environ.get("FUZZ_EXAMPLES", 400)) * share), 10)
    return settings(max_examples=count, phases=[Phase.explicit, Phase.generate])  # a seed does not shrink


class _Embedded(list):
    """JSON inside a string, as call specs and annotations are."""


def _opened(item):
    if isinstance(item, dict):
        return {key: _opened(entry) for key, entry in item.items()}
    if isinstance(item, list):
        return list(map(_opened, item))
    if isinstance(item, str) and item.startswith(("[1, {", '{"')):
        return _Embedded([_opened(json.loads(item))])
    return item


def _closed(item):
    if isinstance(item, dict):
        return {key: _closed(entry) for key, entry in item.items()}
    if isinstance(item, _Embedded):
        return json.dumps(_closed(item[0])) if item else ""
    return list(map(_closed, item)) if isinstance(item, list) else item


def _places(item, path=()):
    for key in item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
        yield item, key, (*path, key)
        yield from _places(item[key], (*path, key))


def mutate(document, random, within=None):
    """A copy with one to three changes, each at a path that holds the key `within`."""
    document = _opened(document)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        every = list(_places(document))
        if not (places := [place for place in every if within is None or within in place[2]]):
            break
        parent, key, _ = random.choice(places)
        # What stands under the same key elsewhere is likely to be well formed here.
        alike = [other[name] for other, name, _ in every if name == key and type(other[name]) is type(parent[key])]
        is_argument = isinstance(parent[key], dict) and any(name.startswith("as_") for name in parent[key])
        move = random.choice(["drop", "odd", "alike", "alike", "grow"])
        if move == "drop":
            del parent[key]
        elif move == "grow" and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        elif move == "grow" and type(parent[key]) is int:
            parent[key] += random.choice([-1, 1, 2])
        else:
            parent[key] = copy.deepcopy(random.choice(alike if move == "alike" else ARGUMENTS if is_argument else ODD))
    return _closed(document)


def mutated(document, within=None):
    """Each test counts its own seeds, since Hypothesis's depend on the modules that earlier tests imported."""

    def change(_):
        seed = next(_SEEDS[os.environ.get("PYTEST_CURRENT_TEST")])
        print(f"mutated with the seed {seed}")
        return mutate(document, Random(seed), within)

    return st.randoms(use_true_random=True).map(change)
