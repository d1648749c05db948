"""Tell attention, feed-forward, norm, linear, convolution and embedding modules apart.

The file names a module's class but not its bases, so the evidence is the class's name, the attribute's name,
and the ops that the module runs.
"""

from __future__ import annotations

import re
from functools import cache, partial

from lowering.analysis.structure import attention
from lowering.analysis.structure.scopes import Scope, Scopes
from lowering.ir.ops import families
from lowering.ir.program import Program

ATTENTION, FEEDFORWARD, NORM = "attention", "feedforward", "norm"
LINEAR, CONVOLUTION, EMBEDDING = "linear", "convolution", "embedding"
LAYERS = frozenset({LINEAR, CONVOLUTION, EMBEDDING})
CROSS = "cross"

# The last of these words in a class's name decides: `LayerNorm` is a norm, and `AttnDownBlock2D` no attention.
_WORDS = {
    ATTENTION: r"Attention|Attn|MHA",
    FEEDFORWARD: r"MLP|Mlp|Feed[Ff]orward|FFN|Ffn|FF$|(?:Mo[eE]|MLP|Mlp)(?:Block|Layer)|Mo[eE]$|Experts$|Intermediate$",
    NORM: r"Norm(?![a-z])|[a-z]norm$",
    LINEAR: r"Linear$|^Conv1D$",  # GPT-2's Conv1D is a linear layer with its weight transposed
    CONVOLUTION: r"Conv(?:Transpose)?[123]d$",
    EMBEDDING: r"Embed(?:ding|dings|der|dingBag)?(?![a-z])",
    "": r"Block|Layer|Model|Encoder|Decoder|Transformer|Output|Head$",
}
_WORD = re.compile("|".join(f"(?P<{kind or 'none'}>{words})" for kind, words in _WORDS.items()))
_NAMES = {
    ATTENTION: re.compile(r"(\w+_)?(attn|attention)\d*"),
    FEEDFORWARD: re.compile(r"(\w+_)?(mlp|ffn?|feed_?forward|moe)(\d*|_context)"),
    NORM: re.compile(r".*norm.*|ln(_\w+|\d*)", re.IGNORECASE),
}
# Some blocks hold the layers of their feed-forward network themselves.
_LOOSE_FEEDFORWARD = re.compile(r"fc[12]|linear[12]|intermediate|output|proj_mlp|ffn|ffn_output")
_CROSS_NAME = re.compile(r"cross|attn2$|encoder_attn|encdec|multihead_attn", re.IGNORECASE)
_OPS = {
    LINEAR: families.LINEARS,
    CONVOLUTION: families.CONVOLUTIONS | families.TRANSPOSED_CONVOLUTIONS,
    EMBEDDING: families.EMBEDDINGS,
    NORM: families.NORMS,
}


@cache
def kind_of_op(packet: str) -> str:
    return next((kind for kind, family in _OPS.items() if packet in family), "")


@cache
def _kind_of_class(class_name: str) -> str:
    words = [match.lastgroup for match in _WORD.finditer(class_name)]
    return words[-1] or "" if words and words[-1] != "none" else ""


def classify(scopes: Scopes, program: Program) -> dict[Scope, list[attention.Core]]:
    """Fill in each module's `kinds`, and return the attention that modules compute themselves."""
    cores: dict[Scope, list[attention.Core]] = {}
    below: dict[Scope, set[str]] = {}
    for scope in reversed(list(scopes.root.walk())):
        inner = below[scope] = {kind for child in scope.children.values() for kind in child.kinds | below[child]}
        if found := [core for node in scope.nodes if (core := attention.core_at(node, program))]:
            cores[scope] = found
        kind = _decide_kind(scope, inner, scope in cores)
        is_lone_layer = kind in LAYERS and kind == _kind_of_class(scope.class_name) and not scope.children
        if kind and (scope.parent is not None or is_lone_layer):  # the whole model is no part of itself
            scope.kinds.add(kind)
        elif scope in cores or any(ATTENTION in child.kinds for child in scope.children.values()):
            inner.add(ATTENTION)
            for child in _find_loose_feedforward(scope, below):
                child.kinds.add(FEEDFORWARD)
                inner.add(FEEDFORWARD)
    _mark_cross(scopes, cores, program)
    return cores


def _decide_kind(scope: Scope, inner: set[str], attends: bool) -> str:
    by_class = _kind_of_class(scope.class_name)
    if by_class in (LINEAR, CONVOLUTION):
        return by_class
    if not scope.children and not attends and by_class in ("", EMBEDDING):
        ops = [kind for node in scope.nodes if (kind := kind_of_op(node.packet))]
        if len(set(ops)) == 1 and (ops[0] == NORM or 0 < len(scope.weights) <= 2):
            return ops[0]
    by_name = next((kind for kind, pattern in _NAMES.items() if pattern.fullmatch(scope.name)), "")
    kind = by_class or (by_name if scope.class_name and (scope.children or scope.weights or attends) else "")
    if kind == ATTENTION or (attends and not kind and not scope.name.isdecimal()):
        return "" if FEEDFORWARD in inner else ATTENTION
    # A wrapper such as `PreNorm(attention)` is named after what it adds.
    return "" if attends or ATTENTION in inner or (kind == NORM and FEEDFORWARD in inner) else kind


def _find_loose_feedforward(block: Scope, below: dict[Scope, set[str]]) -> list[Scope]:
    def is_network(scope: Scope) -> bool:
        linears = sum(LINEAR in module.kinds for module in scope.walk())
        return not scope.kinds and linears >= 2 and ATTENTION not in below[scope]

    children = list(block.children.values()) if block.name[-1:].isdecimal() else []
    named = [child for child in children if _LOOSE_FEEDFORWARD.fullmatch(child.name)]
    if FEEDFORWARD in below[block]:
        return named if "intermediate" in block.children else []
    return named or list(filter(is_network, children))


def _mark_cross(scopes: Scopes, cores: dict[Scope, list[attention.Core]], program: Program) -> None:
    """The data flow decides, since a module named `attn2` may attend to its own input. Failing that, the name."""
    for scope in scopes.root.walk():
        if any(ATTENTION in outer.kinds for outer in scope.lineage() if outer is not scope):
            continue
        if ATTENTION in scope.kinds:
            found = [core for module in scope.walk() for core in cores.get(module, ())]
        elif not (found := cores.get(scope, [])) or scope.parent is None:
            continue
        verdicts = {attention.is_cross(core, partial(scopes.runs_in, scope), program) for core in found} - {None}
        if any(verdicts) if verdicts else _CROSS_NAME.search(f"{scope.class_name} {scope.name}"):
            scope.kinds.add(CROSS)
