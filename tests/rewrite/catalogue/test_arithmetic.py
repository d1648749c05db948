"""Element-wise ops, reductions, factories, products, linear systems and quantization, against eager PyTorch."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch.export import Dim

import lowering
from lowering.bridge import operators
from tests.programs import Function
from tests.rewrite.catalogue.checks import check_opinfo, check_rule, legalized, ops_in

aten, prims, decomposed = torch.ops.aten, torch.ops.prims, torch.ops.quantized_decomposed
EDGES = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, -2, 2.5, -3, 0.1, math.inf, -math.inf, math.nan])
WIDE = torch.cat([EDGES, torch.logspace(-30, 30, 301), -torch.logspace(-30, 30, 301), torch.linspace(-9, 9, 1000)])
MODERATE = WIDE[WIDE.abs() < 80]


def check_ops(names, *args, **tolerances):
    ops = [getattr(aten, name) for name in names.split()]
    without = "+".join(f"aten.{name}" for name in names.split())
    program = check_rule(lambda *xs: [op(*xs) for op in ops], args, without=without, **tolerances)
    assert not any(op.startswith("prims.") for op in ops_in(program))


@pytest.mark.parametrize(
    ("names", "x", "rtol", "atol"),
    [
        ("ceil trunc round sign neg isnan isinf isfinite reciprocal", WIDE, 0, 0),
        ("signbit", WIDE[~WIDE.isnan()], 0, 0),
        ("rsqrt expm1 log1p log2 log10 sinh cosh tanh asinh acosh atanh tan atan asin acos", WIDE, 2e-6, 0),
        ("expm1 log1p sinh cosh tanh asinh acosh atanh atan asin acos", WIDE.double(), 1e-14, 0),
        ("erf erfc erfinv special_erfcx special_ndtri", WIDE, 1e-5, 1e-37),
        ("lgamma digamma", WIDE, 1e-5, 3e-6),
        ("i0 special_i1 special_i0e special_i1e special_modified_bessel_i0", MODERATE, 1e-5, 0),
        ("special_modified_bessel_k0 special_scaled_modified_bessel_k1", MODERATE, 1e-5, 0),
        ("special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1", MODERATE, 1e-5, 3e-6),
    ],
)
def test_functions_are_accurate_from_zero_to_infinity(names, x, rtol, atol):
    check_ops(names, x, rtol=rtol, atol=atol)


def test_binary_functions_keep_their_special_cases():
    a, b = torch.cartesian_prod(EDGES, EDGES).T.contiguous()
    check_ops("atan2 hypot pow maximum minimum", a, b, rtol=2e-6, atol=0)
    check_ops("ne le ge", a, b)


def test_remainders_of_floats_are_exact():
    torch.manual_seed(0)
    a, b = torch.cartesian_prod(EDGES, EDGES).T
    a, b = torch.cat([a, torch.randn(999) * torch.logspace(-3, 9, 999)]), torch.cat([b, torch.randn(999)])
    check_ops("fmod remainder", a, b, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_division_and_bits_are_exact(dtype):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max, (2, 500), dtype=dtype)
    counts = torch.randint(limits.bits, (500,), dtype=dtype)
    a[:2], b = torch.tensor([limits.min, limits.max]), b >> counts
    check_ops("bitwise_and bitwise_or bitwise_xor", a, b)
    check_ops("bitwise_left_shift bitwise_right_shift", a, counts + 1)
    without = "aten.floor_divide+aten.remainder+aten.fmod+aten.div.Tensor_mode"
    check_rule(lambda a, b: (a // b, a % b, a.fmod(b)), (a, b.masked_fill(b == 0, 1)), without=without)


def test_logic_on_bool():
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).bool()
    check_ops("__and__ __or__ __xor__ logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", a, b)


def test_prims_become_aten():
    def model(x):
        return prims.sub(1.0, x), prims.sum(x, [0]), prims.prod(x, [0, 1]), prims.rev(x, [1]), prims.var(x, [1], 1)

    check_rule(model, (torch.randn(3, 4),), without="prims.sub+prims.sum+prims.prod+prims.rev+prims.var")


OPINFOS = """
    mean prod var std any all amin argmin count_nonzero clamp polygamma.polygamma_n_2:polygamma
    cdist:cdist+_cdist_forward nn.functional.pdist:pdist+_pdist_forward new_ones full_like linspace arange eye addmm
    addbmm nn.functional.bilinear:bilinear linalg.inv linalg.solve linalg.solve_ex linalg.det linalg.slogdet
    linalg.cholesky_ex linalg.solve_triangular triangular_solve cholesky_solve linalg.lu linalg.lu_solve
""".split()


@pytest.mark.parametrize("entry", OPINFOS)
@pytest.mark.sweep
def test_opinfo_samples(entry):
    name, _, ops = entry.partition(":")
    without = "+".join(f"aten.{op}" for op in (ops or name.replace(".", "_")).split("+"))

    def is_static(sample):  # tensors as bounds make a size that depends on data
        return name != "linspace" or not any(map(torch.is_tensor, (sample.input, *sample.args)))

    check_opinfo(name, without=without, count=4, where=is_static, atol=1e-4)


def test_the_exponential_of_a_matrix_is_as_accurate_as_pytorchs():
    """In float32 both lose the entries that are small beside the others, so float64 is the judge there."""
    without = "aten.matrix_exp+aten.linalg_matrix_exp"
    check_opinfo("matrix_exp", without=without, dtype=torch.float64, rtol=1e-9, atol=1e-9)
    x = torch.empty(50, 5, 5).uniform_(-9, 9)
    ours = legalized(torch.matrix_exp, (x,), f"without={without}").module()
    exact = x.double().matrix_exp()
    errors = [((run(x) - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).mean() for run in (ours, torch.matrix_exp)]
    assert errors[0] < 2 * errors[1]


def test_reductions_keep_dynamic_sizes():
    def model(x):
        return x.var(0), x.mean(), x.argmax(0), (x > 0).all(0), x.new_ones(x.shape[0])

    without = "aten.var+aten.mean+aten.argmax+aten.all+aten.new_ones"
    check_rule(model, (torch.randn(3, 4),), (torch.randn(7, 4),), without=without, dynamic=[{0: Dim.DYNAMIC}])


def test_a_singular_matrix_is_told_by_info_and_a_large_one_is_refused():
    matrices = torch.tensor([[[0.0, 1], [1, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 1]]])
    check_rule(lambda a: torch.linalg.inv_ex(a).info, (matrices,), without="aten.linalg_inv_ex")
    with pytest.raises(lowering.CannotLower) as caught:
        legalized(lambda a: torch.linalg.inv_ex(a).inverse, (torch.eye(33),), "without=aten.linalg_inv_ex")
    assert "up to 32 × 32" in caught.value.problems[0].reason


def check_exactly(model, *args):
    called = ops_in(torch.export.export(Function(model), args))
    quantizing = sorted(op for op in called if op.count(".") == 1 and ("quant" in op or "qparams" in op))
    check_rule(model, args, without="+".join(quantizing), rtol=0, atol=0)


TIES = torch.arange(-512, 512).reshape(4, 256) * 0.015
SCALES, ZEROS = torch.tensor([0.03, 0.01, 0.06, 0.1]), torch.tensor([3, 0, 1, 120], dtype=torch.int32)


def test_fake_quantization_is_exact():
    def model(x, scale, zero):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.03, 3, 0, 255),
            torch.fake_quantize_per_tensor_affine(x, scale[:1], zero[:1], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scale, zero, 0, 0, 255),
            aten.fake_quantize_per_channel_affine_cachemask(x, scale, zero, 0, 0, 255),
            torch._fake_quantize_learnable_per_tensor_affine(x, scale[:1], zero[:1] + 0.3, 0, 255),
            torch._fake_quantize_learnable_per_channel_affine(x, scale, zero + 0.3, 0, 0, 255),
        )

    check_exactly(model, TIES, SCALES, ZEROS)


def test_decomposed_quantization_is_exact():
    def model(x, scale, zero):
        codes, results = (-128, 127, torch.int8), []
        for kind, given, extra in [
            ("tensor", (0.03, 3, *codes), ()),
            ("tensor", (*decomposed.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), *codes), ()),
            ("channel", (scale.double(), zero.long(), 0, *codes), ()),
            ("token", (*decomposed.choose_qparams_per_token_asymmetric(x, torch.int8), *codes), (torch.float32,)),
            ("channel_group", (scale.repeat(4, 1), zero.repeat(4, 1), *codes, 64), (torch.float32,)),
        ]:
            quantized = getattr(decomposed, f"quantize_per_{kind}")(x, *given)
            results += [quantized, getattr(decomposed, f"dequantize_per_{kind}")(quantized, *given, *extra)]
        return results

    check_exactly(model, TIES, SCALES, ZEROS)


@pytest.mark.parametrize(("mapping", "block"), [("ASYMMETRIC", [1, 32]), ("SYMMETRIC", [2, 256])])
def test_torchao_quantization_is_exact(mapping, block):
    choose, quantize, dequantize = (
        operators.resolve(f"torchao.{name}_affine.default") for name in ("choose_qparams", "quantize", "dequantize")
    )

    def model(x):
        given = (block, *choose(x, mapping, block, torch.int8, -8, 7), torch.int8, -8, 7)
        return dequantize(quantize(x, *given), *given)

    check_exactly(model, TIES)


@pytest.mark.parametrize(
    "name",
    [
        "isclose",
        "nanmean",
        "nn.functional.cosine_similarity",
        "nn.functional.hinge_embedding_loss",
        "nn.functional.margin_ranking_loss",
    ],
)
def test_a_decomposition_that_writes_to_its_own_tensors_leaves_no_write(name):
    program = check_opinfo(name, without=f"aten.{name.rpartition('.')[2]}")
    schemas = [node.target._schema for node in program.graph.nodes if hasattr(node.target, "_schema")]
    assert [schema.name for schema in schemas if schema.is_mutable] == []


def test_fmax_and_fmin_pass_over_nan():
    a, b = torch.tensor([1.0, math.nan, 3.0, math.nan]), torch.tensor([2.0, 5.0, math.nan, math.nan])
    check_rule(lambda a, b: (a.fmax(b), a.fmin(b)), (a, b), (b, a), without="aten.fmax+aten.fmin")


@pytest.mark.parametrize(
    ("draw", "without", "mean", "deviation"),
    [
        (torch.randn_like, "randn_like+randn", 0, 1),
        (torch.rand_like, "rand_like", 0.5, 12**-0.5),
        (lambda x: torch.normal(x + 3, 2.0), "normal+randn", 3, 2),
        (lambda x: torch.randint(-2, 3, x.shape).float(), "randint", 0, 2**0.5),
    ],
)
def test_random_numbers_keep_their_distribution(draw, without, mean, deviation):
    program = legalized(draw, [torch.zeros(200, 200)], f"without={without}")
    assert {op for op in ops_in(program) if "rand" in op or "normal" in op} == {"aten.rand", "aten.rand.default"}
    torch.manual_seed(0)
    drawn = program.module()(torch.zeros(200, 200))
    assert [drawn.mean().item(), drawn.std().item()] == pytest.approx([mean, deviation], abs=0.03)


def test_rrelu_in_evaluation_is_a_leaky_relu():
    check_rule(lambda x: torch.nn.functional.rrelu(x, 0.1, 0.4), (EDGES,), without="aten.rrelu")


def test_extremes_of_masked_lanes_keep_their_infinities():
    def model(x, hidden):
        low, high = x.masked_fill(hidden, -math.inf), x.masked_fill(hidden, math.inf)
        return low.amax(1), high.amin(0, keepdim=True), low.max(), high.min()

    x = torch.tensor([[1.0, 2, 3], [torch.finfo().min, 5, math.nan], [-math.inf, torch.finfo().max, 0]])
    masks = [torch.zeros(3, 3).bool(), torch.ones(3, 3).bool(), torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 1]]).bool()]
    program = legalized(model, [x, masks[0]], "bans=amax/masked+amin/masked+max/masked+min/masked")
    assert "aten.clamp" in ops_in(program)
    for mask in masks:
        torch.testing.assert_close(program.module()(x, mask), model(x, mask), rtol=0, atol=0, equal_nan=True)


def test_selections_of_unknown_size_come_down_to_a_flat_nonzero():
    def model(x):
        return x.nonzero(), x.masked_select(x[0] > 0)

    program = legalized(model, [torch.randn(2, 3, 4)], "without=masked_select,bans=nonzero/self:rank3")
    assert "aten.masked_select" not in ops_in(program)
    for x in (torch.randn(2, 3, 4).relu(), torch.zeros(2, 3, 4)):
        torch.testing.assert_close(program.module()(x), model(x))
