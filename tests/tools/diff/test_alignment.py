"""What counts as a change in a graph, and how short the diff is."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowering.bridge.interpreter import Interpreter
from lowering.tools.diff import compare, sequences
from tests.tools.diff.models import insert_after, program_of, random_steps

SIN, COS, SUB, MUL = "aten.sin.default", "aten.cos.default", "aten.sub.Tensor", "aten.mul.Tensor"


def edits(old, new, **options):
    diff = compare(old, new, fold=False, **options)
    return [line.sign + line.text for hunk in diff.hunks for line in hunk.lines if line.sign != " "]


def shuffled(program, seed):
    """The same graph under other names, in another valid order."""
    generator, graph = random.Random(seed), program.graph
    waiting, ready = graph.nodes(), set(graph.inputs)
    while waiting:
        node = generator.choice([pending for pending in waiting if ready.issuperset(pending.operands)])
        waiting.remove(graph.insert(node))
        ready.add(node.result)
        node.name = node.result.name = f"v{len(waiting)}"
    return program


def wide_steps(seed):
    generator = random.Random(seed)
    steps = [(generator.choice([SIN, COS]), generator.randrange(at + 2)) for at in range(12)]
    return steps + [(SUB, at + 13, at + 2) for at in range(11)]


@pytest.mark.parametrize("seed", range(20))
def test_other_names_and_another_order_of_pure_nodes_are_no_change(seed):
    assert not compare(program_of(wide_steps(seed)), shuffled(program_of(wide_steps(seed)), seed)).differs


@pytest.mark.parametrize("op", ["aten.relu.default", SIN])
def test_one_inserted_or_removed_node_is_one_line_wherever_it_is(op):
    steps = random_steps(40, seed=1)
    for position in range(40):
        old, new = program_of(steps), insert_after(program_of(steps), [position], op)
        assert [line[0] for line in edits(old, new)] == ["+"], position
        assert [line[0] for line in edits(new, old)] == ["-"], position


@pytest.mark.parametrize("periodic", [False, True])
def test_hundreds_of_insertions_among_look_alike_nodes_stay_one_line_each(periodic):
    steps = random_steps(3000, seed=2)
    if periodic:
        steps = [[(SIN, at), (MUL, at, 2.0), (SUB, at, at - 2)][(at - 1) % 3] for at in range(1, 3001)]
    new = insert_after(program_of(steps), random.Random(0).sample(range(3000), 300), "aten.relu.default")
    assert compare(program_of(steps), new).nodes == dict(added=300, removed=0, changed=0, moved=0, annotated=0)


def test_changed_literals_change_only_their_own_lines():
    def steps(factor):
        return [[(SIN, at), (MUL, at, factor(at)), (SUB, at, at - 2)][(at - 1) % 3] for at in range(1, 901)]

    diff = compare(program_of(steps(lambda at: 2.0)), program_of(steps(lambda at: 3.0 if at % 2 else 2.0)))
    assert diff.nodes == dict(added=0, removed=0, changed=150, moved=0, annotated=0)


@pytest.mark.parametrize(("ours", "theirs"), [(0.0, -0.0), (1.0, True), (0.1, 0.1 + 2e-17), (1.0, float("nan"))])
def test_literals_that_python_takes_for_equal_or_near_differ(ours, theirs):
    assert compare(program_of([(MUL, 0, ours)]), program_of([(MUL, 0, theirs)])).differs
    assert not compare(program_of([(MUL, 0, theirs)]), program_of([(MUL, 0, theirs)])).differs


def test_swapped_operands_show_even_behind_inserted_nodes():
    old, new = program_of([(SUB, 0, 1)]), program_of([(SIN, 0), (SIN, 1), (SUB, 3, 2)])
    assert "-sub_1: float32[4] = aten.sub.Tensor(x_1, y_1)" in edits(old, new)


def test_a_far_user_is_shown_when_only_some_users_take_the_inserted_node():
    chain = [(COS, at) for at in range(3, 23)]
    old = program_of([(SIN, 0), (COS, 2), *chain, (SUB, 23, 2)])
    new = program_of([(SIN, 0), (COS, 2), *chain, (SUB, 23, 2)])
    user, value = new.graph.sink.previous, new.graph.first.result
    user.replace_operand(
        value, new.graph.add(MUL, {"self": value, "other": 2.0}, value.type, before=value.producer.next).result
    )
    lines = [line.sign + line.text for hunk in compare(old, new).hunks for line in hunk.lines]
    assert [line[0] for line in lines if line[0] != " "] == ["+"]
    assert " sub_1: float32[4] = aten.sub.Tensor(cos_21, mul_1)" in lines


@pytest.mark.parametrize("effect", [("aten.sin_.default", 0), ("aten.rand_like.default", 0)])
def test_a_move_past_a_write_or_another_draw_is_a_change(effect):
    other = (COS, 0) if "sin_" in effect[0] else ("aten.randn_like.default", 0)
    old, new = program_of([effect, other, (SUB, 2, 3)]), program_of([other, effect, (SUB, 3, 2)])
    assert compare(old, new).nodes["moved"] == 1
    assert all(line.endswith("# moved") for line in edits(old, new))


def _steps(draw):
    steps = []
    for count in range(2, 2 + draw(st.integers(1, 5))):
        op, earlier = (
            draw(st.sampled_from([SIN, "aten.sin_.default", "aten.alias.default", SUB])),
            st.integers(0, count - 1),
        )
        steps.append((op, draw(earlier), draw(earlier)) if op == SUB else (op, draw(earlier)))
    return steps


@settings(max_examples=300)
@given(st.data())
def test_programs_that_give_other_results_always_differ(data):
    steps = _steps(data.draw)
    old, new = program_of(steps), shuffled(program_of(steps), data.draw(st.integers(0, 99)))
    if data.draw(st.booleans()):
        node = data.draw(st.sampled_from(new.graph.nodes()))
        earlier = new.graph.values()
        node.set_arg(0, data.draw(st.sampled_from(earlier[: earlier.index(node.result)])))

    def results(program):
        inputs = [torch.tensor([0.3, 0.7, 1.1, 1.9]), torch.tensor([0.2, 0.5, 1.3, 1.7])]
        return torch.stack([*Interpreter().run(program, inputs).outputs, *inputs])

    diff = compare(old, new)
    assert torch.equal(results(old), results(new)) or (diff.differs and diff.hunks)


@given(st.lists(st.integers(0, 3), max_size=200), st.lists(st.integers(0, 3), max_size=200))
def test_an_alignment_is_a_common_subsequence(first, second):
    pairs = sequences.align(first, second)
    assert all(first[i] == second[j] for i, j in pairs)
    assert all(a[0] < b[0] and a[1] < b[1] for a, b in zip(pairs, pairs[1:], strict=False))
    assert len(sequences.align(first, first)) == len(first)
