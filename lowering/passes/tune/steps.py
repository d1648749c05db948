"""The steps of the pass, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from lowering.analysis import liveness
from lowering.ir.graph import Node
from lowering.ir.program import Program
from lowering.passes.tune import codes, finding, kernels, masks, tidying
from lowering.rewrite import catalogue
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import folder
from lowering.rewrite.folding.storing import Policy
from lowering.rewrite.quantizing import round_trip
from lowering.targets.legality import Legality
from lowering.targets.target import Target

_FOLDED_BYTES = 1 << 22  # of one mask or table


def run(program: Program, target: Target) -> Counter[str]:
    done, preferences = Counter[str](), target.preferences
    dead, idle = set(liveness.dead_nodes(program)), set(liveness.unused_weights(program))

    def edit(what: str, step: Callable[[Editor], int]) -> None:
        editor.forget_memory()
        done[what] += step(editor)

    with Editor(program) as editor:
        editor.may_go = lambda node: node not in dead
        editor.sharing.minds_shared_outputs = target.ops is None  # no back end returns views
        edit("folded a batch norm", tidying.fold_batch_norms)
        edit("squared without a root", tidying.square_without_roots)
        if preferences.weight_kernel:
            edit("gave a layer its integer kernel", lambda editor: kernels.rewrite(editor, preferences.weight_kernel))
        if preferences.unsigned:
            edit("made an activation's codes unsigned", lambda editor: codes.make_unsigned(program))
            edit("made a weight's codes unsigned", kernels.make_weights_unsigned)
        edit("dropped a mask that hides nothing", masks.drop_open_masks)
        edit("shared keys without copies", lambda editor: _share_keys(editor, target))
        if preferences.avoids:
            edit("took a quicker form", lambda editor: _avoid_slow_forms(editor, target))
    if preferences.folds or finding.computes_frequencies(program):
        policy = Policy(_FOLDED_BYTES, weights=preferences.folds)
        done["folded a constant node"] += folder.fold(program, policy, {}).counts["nodes"]
    with Editor(program) as editor:
        editor.may_go = lambda node: node not in dead
        editor.sharing.minds_shared_outputs = target.ops is None
        if preferences.folds:
            edit("dropped a sum with zeros or a product with ones", tidying.drop_neutral_operands)
            edit("dropped a copy", tidying.drop_copies)
        edit("made a gather a transpose", tidying.transpose_for_gathers)
        edit("merged two moves", tidying.cancel_moves)
        edit("shared equal work", tidying.share_repeats)
        if target.moves_codes:
            edit("dropped a repeated Q", _drop_repeated_codes)
            edit("kept a move on codes", _close_moves)
            editor.settle()
            edit("gave a reader its own DQ", lambda editor: codes.separate_readers(program))
    program.remove_weights(value for value in liveness.unused_weights(program) if value not in idle)
    if not target.takes_constants:
        program.persist_weights()
    return done


def _drop_repeated_codes(editor: Editor) -> int:
    found = [node for node in codes.find_repeated(editor.program) if finding.can_change(node, editor.memory)]
    for node in found:
        dequantize = node.operands[0].producer
        assert dequantize is not None
        editor.replace(node, dequantize.operands[0], heir=None)
    return len(found)


def _close_moves(editor: Editor) -> int:
    """Each gets a pair on the grid that its values lie on already."""
    count = 0
    for node in list(editor.program.graph.walk()):
        if codes.is_open_move(node) and finding.can_change(node, editor.memory):
            moved, readers = node.result, list(node.result.uses)
            paired = editor.call(round_trip, moved, *codes.grid_before(node), before=node.next, like=node)
            for reader in readers:
                reader.replace_operand(moved, paired)
            editor.note_strides(paired, moved.tensor)
            count += 1
    return count


def _share_keys(editor: Editor, target: Target) -> int:
    """Only where the attention is to be spelt out, since a converter would make the copies again."""
    legality, count = Legality(editor.program, target), 0
    for node in editor.program.graph:
        if found := finding.find_grouped_keys(node, editor.memory):
            if not legality.is_legal(node) or target.preferences.is_slow(node, legality.dependence.is_computed):
                for name, arg in zip(("key", "value", "enable_gqa"), (*found, True), strict=True):
                    node.set_arg(name, arg)
                count += 1
    return count


def _avoid_slow_forms(editor: Editor, target: Target) -> int:
    """A slow node that no rule replaces stays, and so do the illegal ones, which a later pass mends."""
    legality, original = Legality(editor.program, target), set(editor.program.graph.walk())
    editor.tracer.dependence = legality.dependence

    def is_fine(node: Node) -> bool:
        if target.preferences.is_slow(node, legality.dependence.is_computed):
            return any(map(editor.memory.is_pinned, node.results)) if node in original else False
        return node in original or legality.is_legal(node)

    driver = Driver(editor, catalogue.load(), is_fine, objection=legality.objection)
    driver.sweep()
    return len(original.intersection(driver.replaced))
