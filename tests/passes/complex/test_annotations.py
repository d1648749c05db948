"""Which arguments of a plug-in's rule arrive as `Complex`."""

import functools
import inspect
import textwrap

import pytest
import torch

from lowering import Complex, complex_rule
from lowering.passes.complex.annotations import asks_for_complex
from tests.passes.complex.checks import check, z

IMPORTS = """
    import typing
    from collections.abc import Sequence
    from typing import Annotated, List, Optional, Union
    from torch import Tensor
    import lowering
    import lowering as lm
    from lowering import Complex
    from lowering import Complex as Z
    MaybeComplex = Optional[Complex]
"""
COMPLEX = [
    *("Complex", "Z", "lowering.Complex", "lm.Complex", "MaybeComplex", "Annotated[Complex, 'gain']"),
    *("Optional[Complex]", "typing.Optional[Z]", "Union[None, Complex]", "Complex | None", "None|Complex"),
    *("list[Complex]", "List[Complex]", "Sequence[Complex]", "tuple[Complex, ...]", "tuple[Complex, Complex]"),
    *("Optional[list[Complex]]", "Sequence[MaybeComplex]", "Complex | list[Complex]"),
    *("'Complex'", "Optional['Complex']", "list['Z']", "'Optional[Complex]'"),
]
OTHERS = [
    *("Tensor", "complex", "None", "list", "List", "Optional[Tensor]", "Complex | Tensor", "tuple[Complex, int]"),
    *("dict[str, Complex]", "type[Complex]", "'Absent'", "'not a type'"),
]


def asks(annotation, *, postponed, imports=IMPORTS, wrap=lambda function: function):
    future = "from __future__ import annotations\n" if postponed else ""
    names = {}
    exec(f"{future}{textwrap.dedent(imports)}\ndef rule(a: 'Absent', b: {annotation}): ...", names)
    function = wrap(names["rule"])
    return asks_for_complex(function, inspect.signature(function).parameters["b"])


@pytest.mark.parametrize("postponed", [False, True])
def test_an_annotation_counts_by_its_type_and_not_its_spelling(postponed):
    assert [text for text in COMPLEX + OTHERS if asks(text, postponed=postponed)] == COMPLEX


@pytest.mark.parametrize("annotation", ["Complex", "Optional[Complex]", "Sequence[Complex]", "lowering.Complex | None"])
def test_the_usual_names_need_no_import_at_run_time(annotation):
    assert asks(annotation, postponed=True, imports="")


def test_another_class_of_the_same_name_does_not_count():
    assert not asks("Complex", postponed=True, imports="from numbers import Complex")


def test_a_wrapped_rule_is_read_in_its_own_module():
    assert asks("MaybeComplex", postponed=True, wrap=lambda rule: functools.wraps(rule)(lambda *args: rule(*args)))


def test_real_operands_reach_a_rule_as_complex(tmp_path):
    @torch.library.custom_op("annotated::affine", mutates_args=())
    def affine(x: torch.Tensor, gain: torch.Tensor | None, terms: list[torch.Tensor]) -> torch.Tensor:
        return (x if gain is None else x * gain) + sum(terms)

    affine.register_fake(lambda x, gain, terms: torch.empty_like(x))

    @complex_rule("annotated.affine")
    def rule(x: Complex, gain: "DefinedLater", terms: tuple[Complex, ...]):
        x = x if gain is None else Complex(x.re * gain.re, x.im * gain.re)
        return Complex(x.re + sum(term.re for term in terms), x.im + sum(term.im for term in terms))

    check(tmp_path, lambda x, r: (affine(x, r, [r, x]), affine(x, None, [r])), (z(3), torch.randn(3)))


DefinedLater = Complex | None
