"""Exported programs: every field of a file counts unless it cannot change what the program does."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import fixtures
import lowering
from lowering.tools.diff import compare
from lowering.tools.diff.files import compare_paths
from tests.programs import document, export
from tests.tools.diff.models import Everything, Stack, rewritten, same, with_json

X = (torch.ones(2, 4),)
# Where a file came from, what follows from the rest of it, and what the reader checks against the rest.
HARMLESS = re.compile(
    r"/metadata/|/hint/|/strides/|/storage_offset/|/requires_grad$|/nodes/\d+/name$|/as_graph/name$|/kind$"
    r"|/is_hop_single_tensor_return$|/is_single_tensor_return$|/as_none$|/fqn$|^/torch_version|^/schema_version"
    r"|/constant_input/name$"
)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return export(
        Everything(),
        (torch.randn(6, 4), torch.randn(9, 2)),
        tmp_path_factory.mktemp("diff") / "everything.pt2",
        kwargs={"scale": torch.ones(2), "mode": "fast"},
        dynamic={"x": {0: Dim.AUTO}, "y": {0: Dim.AUTO}, "scale": None, "mode": None},
    )


def leaves(raw, path=""):
    for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(item, dict | list):
            yield from leaves(item, f"{path}/{key}")
        else:
            yield f"{path}/{key}", raw, key


def altered(item):
    if not isinstance(item, str):
        return not item if isinstance(item, bool) else 3 if item is None else item + 1
    for old, new in (("builtins.tuple", "builtins.list"), ("Symbol(", "Abs(Symbol("), ("%", "//")):
        if old in item:
            return item.replace(old, new, 1).replace("True)", "True))", old == "Symbol(")
    return item + "x"


def test_a_change_to_any_field_that_has_a_meaning_is_a_difference(everything, tmp_path):
    original, raw = lowering.load(everything), document(everything)
    assert original.guards and original.ranges
    judged, missed = 0, []
    for path, parent, key in [leaf for leaf in leaves(raw) if not HARMLESS.search(leaf[0])]:
        before, parent[key] = parent[key], altered(parent[key])
        try:
            other = lowering.load(with_json(everything, tmp_path / "other.pt2", raw))
            judged += 1
            missed += [] if compare(original, other).differs else [path]
        except lowering.BadInput:
            pass
        parent[key] = before
    assert judged > 150 and not missed


def test_other_names_for_all_values_and_symbols_are_no_change(everything, tmp_path):
    program = lowering.load(everything)
    for graph in program.graph.graphs():
        for number, value in enumerate(found for found in graph.values() if found.is_tensor or found.producer):
            value.name = f"v{number}"
    lowering.save(program, tmp_path / "renamed.pt2")

    def renumbered(name, data):
        return (
            re.sub(rb"\bs(\d+)\b", lambda match: b"s%d" % (500 - int(match[1])), data)
            if name.endswith("l.json")
            else data
        )

    other = rewritten(tmp_path / "renamed.pt2", tmp_path / "other.pt2", renumbered)
    assert lowering.load(other).ranges.keys().isdisjoint(program.ranges)
    assert not compare_paths(everything, other).differs


def test_a_change_in_a_subgraph_is_shown_inside_it(everything):
    old, new = lowering.load(everything), lowering.load(everything)
    next(node for node in new.graph.graphs()[2] if node.op == "aten.mul.Tensor").set_arg("other", 3)
    (hunk,) = compare(old, new, context=1).hunks
    assert [(line.sign, line.text.split("(")[0]) for line in hunk.lines][0] == (" ", "  graph 1")
    assert [line.text[-3:] for line in hunk.lines if line.sign != " "] == [" 2)", " 3)"]


def test_a_change_in_many_blocks_is_shown_once_and_an_odd_one_apart(tmp_path):
    old = export(Stack([same] * 8), X, tmp_path / "old.pt2")
    new = export(Stack([*[torch.sin] * 5, torch.cos, torch.sin, same]), X, tmp_path / "new.pt2")
    diff = compare_paths(old, new)
    assert [(hunk.module, len(hunk.modules)) for hunk in diff.hunks] == [("layers.{0-4,6}", 6), ("layers.5", 1)]
    assert [line.sign for line in diff.hunks[0].lines] == [" ", " ", "+", " ", " "]
    assert diff.ops == [("aten.cos.default", 0, 1), ("aten.sin.default", 0, 6)]
    assert not diff.weights and not diff.signature
    assert len(compare_paths(old, new, fold=False).hunks) == 7
    assert [hunk.module for hunk in compare_paths(old, new, modules=["*.5"]).hunks] == ["layers.5"]
    assert not compare_paths(old, new, modules=["layers.7"]).differs
    with pytest.raises(lowering.BadInput, match="did you mean layers.1"):
        compare_paths(old, new, modules=["layer.1"])


class Weighted(nn.Module):
    def __init__(self, **weights):
        super().__init__()
        for name, tensor in weights.items():
            (self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer)(name, tensor)
        self.names = list(weights)

    def forward(self, x):
        return [x + getattr(self, name).float() for name in self.names]


def test_weights_added_removed_renamed_retyped_untied_or_changed_in_value(tmp_path):
    table, shared = torch.arange(8.0), torch.rand(4)
    old = dict(kept=table[4:], value=torch.ones(4), cast=torch.rand(4), role=torch.rand(4), a=shared, b=shared)
    new = old | dict(kept=table[4:].clone(), value=torch.tensor([1, 1, 1.25, 1]), b=shared.clone())
    new |= dict(cast=old["cast"].bfloat16(), role=nn.Parameter(old["role"]), now=torch.full((4,), 3.0))
    old |= dict(then=torch.full((4,), 3.0), gone=torch.rand(1))
    paths = (
        export(Weighted(**old), X, tmp_path / "old.pt2"),
        export(Weighted(**new, more=torch.rand(2, 1)), X, tmp_path / "new.pt2"),
    )
    assert {change.name: change[1:] for change in compare_paths(*paths).weights} == {
        "value": ("value", "float32[4]", "float32[4]", "1 of 4, by up to 0.25"),
        "cast": ("retyped", "float32[4]", "bfloat16[4]", ""),
        "role": ("retyped", "float32[4], buffer", "float32[4], parameter", ""),
        "b": ("retyped", "float32[4]", "float32[4]", "no longer tied to a"),
        "now": ("renamed", "then", "now", ""),
        "gone": ("removed", "float32[1]", None, ""),
        "more": ("added", None, "float32[2, 1]", ""),
    }


def test_an_equal_crc_hides_neither_other_values_nor_damage(tmp_path):
    old = export(Weighted(w=torch.zeros(4)), X, tmp_path / "old.pt2")
    collision = bytes.fromhex("410671db01").ljust(16, b"\0")  # the CRC's own polynomial
    new = rewritten(old, tmp_path / "new.pt2", lambda name, data: collision if name.endswith("weight_0") else data)
    assert lowering.load(old).weights["w"].blob.crc == lowering.load(new).weights["w"].blob.crc
    assert compare_paths(old, new).differs and not compare_paths(old, new, quick=True).differs
    new.write_bytes(new.read_bytes().replace(collision, b"\1" * 16))
    with pytest.raises(lowering.BadInput, match="damaged"):
        compare_paths(old, new)


def test_history_and_sample_inputs_are_noted_and_do_not_count(tmp_path):
    old = export(Stack([same]), X, tmp_path / "old.pt2")
    new = lowering.lower(export(Stack([same]), (torch.zeros(2, 4),), tmp_path / "new.pt2"), "prune")
    diff = compare(lowering.load(old), new)
    assert not diff.differs and {note.name for note in diff.notes} == {"history", "sample inputs"}


def test_annotations_are_lines_of_their_own_below_an_unchanged_node(everything):
    old, new = lowering.load(everything), lowering.load(everything)
    node = next(node for node in new.graph if node.op == "aten.linear.default")
    node.annotate("mark", {"of": node.operands[1]})
    diff = compare(old, new, context=0)
    assert [line.sign for line in diff.hunks[0].lines] == [" ", "+"]
    assert diff.hunks[0].lines[1].text == '  # mark: {"of": "%@fc.weight"}'
    assert diff.annotations == [("mark on nodes", None, "1 node")]


def test_further_models_and_extra_files_count(everything):
    old, new = lowering.load(everything), lowering.load(everything)
    for program in (old, new):
        program.others = [lowering.load(everything)]
        program.others[0].name = "second"
    assert not compare(old, new).differs
    new.others[0].guards = []
    assert compare(old, new).models["second"].differs and compare(old, new).differs
    new.others = []
    new.members["extra/note"] = new.samples
    assert [change.name for change in compare(old, new).archive] == ["file extra/note", "model second"]


def test_lowering_llama_changes_only_the_rotary_lines():
    old = lowering.load(fixtures.path("llama4_text_dyn"))
    diff = compare(old, lowering.lower(old, "complex"))
    assert {hunk.module for hunk in diff.hunks} == {
        "model.rotary_emb",
        *(f"model.layers.{n}.self_attn" for n in (0, 1)),
    }
    assert not [line for hunk in diff.hunks for line in hunk.lines if line.sign != "-" and "complex" in line.text]


def test_data_dependent_sizes_that_come_or_go_are_one_entry(tmp_path):
    old = export(lambda x: x.nonzero().sum() + x[x > 0].sum(), X, tmp_path / "old.pt2")
    new = export(torch.sum, X, tmp_path / "new.pt2")
    assert compare_paths(old, new).signature == [("ranges", "2 data-dependent sizes", None)]


def test_a_removed_last_block_is_only_removed_lines(tmp_path):
    def layers(count):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)), nn.Tanh())

    diff = compare_paths(*(export(layers(count), X, tmp_path / f"{count}.pt2") for count in (3, 2)))
    assert [(hunk.module, [line.sign for line in hunk.lines if line.sign != " "]) for hunk in diff.hunks] == [
        ("2", ["-"])
    ]
