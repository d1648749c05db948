"""Whatever a parser is given, it answers or raises an error that a user can act on."""

import contextlib
import io
import math
import pickle
import zipfile

import sympy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy import functions

from lowering import LoweringError
from lowering.archive.blobs import MemoryBlob
from lowering.archive.pickles import read_saved, write_saved
from lowering.archive.source import Source
from lowering.ir import expressions, guards, hazards, samples, storage
from lowering.ir.types import DType, TensorType
from lowering.passes import options, registry
from tests.archive.archives import SAMPLES, SMALL, pack, unpack
from tests.fuzz.mutations import examples, mutated

MEMBERS = unpack()
DOCUMENTS = {name: data for name, data in MEMBERS.items() if isinstance(data, dict)}
SAVED = unpack(io.BytesIO(MEMBERS[SAMPLES]))
refusal = contextlib.suppress(LoweringError)


def copied(data):
    buffer = io.BytesIO()
    storage.write(storage.read(Source("fuzzed", data)), buffer)
    return buffer.getvalue()


@st.composite
def damaged(draw, data, start=0):
    result = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = start + draw(st.randoms(use_true_random=True)).randrange(len(data) - start)
        new = draw(st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\xff" * 8, bytes(4)]))
        result[at : at + draw(st.sampled_from([len(new)] * 6 + [0, len(data)]))] = new
    return bytes(result)


ZIPS = [SMALL.read_bytes(), pack(MEMBERS, io.BytesIO(), compression=zipfile.ZIP_DEFLATED).getvalue()]


@examples(1)
@given(st.one_of(*(damaged(data, start) for data in ZIPS for start in (0, len(data) - 1400))))
def test_a_damaged_zip_is_refused_or_gives_the_original_members(data):
    with refusal:
        assert unpack(io.BytesIO(copied(data))) == MEMBERS


@examples(1)
@given(mutated(DOCUMENTS))
def test_json_that_can_be_read_is_written_stably(documents):
    data = pack(MEMBERS | documents, io.BytesIO()).getvalue()
    try:
        program = storage.read(Source("fuzzed", data))
    except LoweringError:
        return
    hazards.find(program)
    once = copied(data)
    assert unpack(io.BytesIO(copied(once))) == unpack(io.BytesIO(once))


@examples(1)
@given(damaged(SAVED["data.pkl"]))
def test_damaged_sample_inputs_are_read_and_edited_or_refused(data):
    program = storage.load(SMALL)
    program.samples = MemoryBlob(pack(SAVED | {"data.pkl": data}, io.BytesIO()).getvalue())
    hazards.find(program)
    with refusal:
        samples.read(program)
    with refusal:
        samples.edit(program, {0: 1}, [1])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


@examples(0.25)
@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=3), inner)
    )
)
def test_plain_pickles_are_read_and_written_as_python_does(data):
    theirs = pack(SAVED | {"data.pkl": pickle.dumps(data, protocol=2)}, io.BytesIO()).getvalue()
    assert read_saved(MemoryBlob(theirs), "fuzzed").root == data
    assert pickle.loads(unpack(io.BytesIO(write_saved(data).read()))["data.pkl"]) == data


def spelt(atoms, calls, signs):
    def grow(inner):
        call = st.builds("{}({})".format, st.sampled_from(calls), st.lists(inner, max_size=3).map(", ".join))
        return call | st.builds("({} {} {})".format, inner, st.sampled_from(signs.split()), inner)

    return st.recursive(st.sampled_from(atoms), grow, max_leaves=8) | st.text("s1L()[]'*.,-\0é", max_size=12)


NUMBERS = ["0", "1", "-1", "3", "4000", "1e308", "0.5", "9" * 400, "True", "'x'"]
SIZES = [*NUMBERS, "oo", "nan", "s1", "Symbol('u0', integer=True)", "Float('1e999', precision=53)", "Integer(2)"]


@examples(2)
@given(spelt(SIZES, [*expressions.FUNCTIONS, "eval"], "+ - * // % ** < /"))
def test_a_shape_expression_that_is_accepted_can_be_shown_spelt_and_computed(text):
    try:
        tree = expressions.parse(text)
    except LoweringError:
        return
    expressions.show(tree)
    assert expressions.source(expressions.parse(expressions.source(tree))) == expressions.source(tree)
    with refusal:
        assert type(expressions.evaluate(tree, dict.fromkeys(expressions.symbols_of(tree), 3))) in (int, float, bool)


A, B = sympy.symbols("s1 s2", integer=True, positive=True)
OPERATIONS = [sympy.Add, sympy.Mul, functions.Max, functions.Min, lambda a, b: a + 2 * b - 1]
OPERATIONS += [lambda a, b: functions.FloorDiv(a, b + 1), lambda a, b: functions.Mod(a, b + 1)]


@examples(0.15)
@given(
    st.recursive(
        st.sampled_from([A, B, sympy.Integer(2), sympy.Integer(7)]),
        lambda inner: st.builds(lambda function, a, b: function(a, b), st.sampled_from(OPERATIONS), inner, inner),
        max_leaves=5,
    ),
    st.integers(1, 99),
)
def test_a_shape_expression_has_the_value_that_sympy_gives_it(expression, size):
    tree = expressions.parse(sympy.srepr(expression))
    assert expressions.evaluate(tree, {"s1": size, "s2": 5}) == expression.subs({A: size, B: 5})


QUERIES = [*NUMBERS, "L['x']", "L['x'].size()", "L['x'].size()[0]", "L['x'].stride()[9]", "L['x'].a.dim()", "math.inf"]


@examples(2)
@given(spelt(QUERIES, ["min", "round", "int", "math.gcd", "math.exp", "not ", "open"], "+ * / // % ** << >> == and if"))
def test_a_guard_that_is_accepted_can_be_judged_and_rewritten(guard):
    kind = TensorType.dense(DType.float32, (3, 4))
    with refusal:
        assert guards.holds(guard, lambda path: kind) in (True, False)
    with refusal:
        guards.parse(guards.rewrite(guard, lambda path: range(1, 2)))
    with refusal:
        guards.rewrite(guard, lambda path: kind)


WORDS = [
    "",
    "0",
    "-1",
    "1",
    "1e999",
    "9" * 5000,
    "²",
    "true",
    "auto",
    "tp2",
    "tp0",
    "dp2+tp2",
    "1x2x2",
    "0x0x0",
    "*",
    "[",
]
WORDS += ["1MB", "MB", "float8_e4m3fn", "a+b", "+", "\0", "~", str(math.nan)]


@st.composite
def pass_strings(draw):
    name = draw(st.sampled_from(registry.names()))
    keys = st.sampled_from([*options.options_of(registry.find(name)), "other"])
    entry = st.builds("{}={}".format, keys, st.sampled_from(WORDS) | st.text(max_size=6))
    return f"{name}:{','.join(draw(st.lists(entry | st.text(':,=+ a', max_size=3), max_size=3)))}"


@examples(2)
@given(pass_strings() | st.text(max_size=12))
def test_a_pass_string_is_refused_or_spelt_back_to_the_same_pass(text):
    try:
        step = registry.parse(text)
    except LoweringError:
        return
    if not options.files_of(step):
        assert registry.parse(options.spell(step)) == step
