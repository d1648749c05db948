"""Rules for indexing, scattering, sorting and scans.

Each rule runs as the plain function that it is on all of OpInfo's samples, and a few go through `legalize`.
"""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lowering.errors import CannotLower
from lowering.rewrite.catalogue import experts, indexing, masks, medians, scans, scattering, sorting
from tests.rewrite.catalogue.checks import _opinfos, check_opinfo, check_rule

NAN, INF = math.nan, math.inf
REDUCTIONS = [f"scatter_reduce.{name}" for name in ("sum", "prod", "mean", "amax", "amin")]
# The rule, the overloads that it stands for, and the OpInfos that call them if they are not named alike.
CASES = [
    (experts.count_in_equal_bins, "histc"),
    (experts.count_each_value, "bincount"),
    (sorting.sort_by_topk, "sort.stable"),
    (sorting.sort_by_ranks, "sort.stable"),
    (sorting.as_general_sort, "sort"),
    (sorting.as_order_of_sort, "argsort"),
    (sorting.as_greatest_of_rows, "topk"),
    (sorting.take_the_best_by_ranks, "topk"),
    (sorting.as_start_of_sort, "topk"),
    (sorting.find_first_maximum, "argmax"),
    (sorting.find_first_minimum, "argmin"),
    (sorting.take_at_argmax, "max.dim", "max.reduction_with_dim"),
    (sorting.take_at_argmin, "min.dim", "min.reduction_with_dim"),
    (sorting.count_the_edges_below, "searchsorted.Tensor searchsorted.Scalar"),
    (sorting.as_search, "bucketize.Tensor"),
    (sorting.compare_with_each, "isin.Tensor_Tensor"),
    (medians.take_kth_of_sort, "kthvalue"),
    (medians.take_middle_or_first_nan, "median.dim"),
    (medians.take_middle_number, "nanmedian.dim"),
    (medians.as_median_of_all, "median"),
    (medians.as_nanmedian_of_all, "nanmedian"),
    (medians.take_end_of_longest_run, "mode"),
    (medians.read_quantiles, "quantile quantile.scalar"),
    (medians.read_nanquantiles, "nanquantile nanquantile.scalar"),
    (scans.cast_before_summing, "cumsum"),
    (scans.add_by_doubling, "cumsum"),
    (scans.multiply_by_doubling, "cumprod"),
    (scans.add_exponentials_by_doubling, "logcumsumexp"),
    (scans.keep_maximum_by_doubling, "cummax"),
    (scans.keep_minimum_by_doubling, "cummin"),
    (indexing.select_by_one_index, "index.Tensor", "__getitem__"),
    (indexing.select_from_all, "take"),
    (indexing.select_rows, "embedding", "nn.functional.embedding"),
    (indexing.as_plain_selection, "index_select"),
    (indexing.select_by_int32, "index_select"),
    (indexing.select_by_gathering, "index_select"),
    (indexing.gather_from_all, "gather"),
    (indexing.compare_with_classes, "one_hot", "nn.functional.one_hot"),
    (indexing.select_in_reverse, "flip"),
    (indexing.swap_the_two_ends, "roll"),
    (indexing.expand_each_axis, "repeat"),
    (indexing.select_the_diagonal, "diagonal"),
    (indexing.keep_upper_triangle, "triu"),
    (indexing.keep_lower_triangle, "tril"),
    (scattering.look_up_few_rows, "index_put"),
    (scattering.scatter_whole_rows, "index_put"),
    (scattering.look_up_each_row, "index_put"),
    (scattering.put_among_all, "put"),
    (scattering.add_along, "index_add"),
    (scattering.copy_along, "index_copy"),
    (scattering.fill_along, "index_fill.int_Scalar index_fill.int_Tensor"),
    (scattering.reduce_along, "index_reduce", "index_reduce.mean", "index_reduce.amax"),
    (scattering.scatter_a_tensor, "scatter.value"),
    (scattering.as_scatter_reduce, "scatter.reduce scatter.value_reduce"),
    (scattering.scatter_sums, "scatter_reduce.two", *REDUCTIONS),
    (scattering.reduce_the_writers, "scatter_reduce.two", *REDUCTIONS),
    (scattering.take_the_last_writer, "scatter.src"),
    (scattering.add_up_the_writers, "scatter_add"),
    (scattering.choose_at_one_place, "select_scatter"),
    (scattering.join_around_the_slice, "slice_scatter"),
    (scattering.choose_inside_the_slice, "slice_scatter"),
    (masks.choose_by_mask, "index_put"),
    (masks.choose_by_running_count, "masked_scatter"),
    (masks.search_running_count, "nonzero_static"),
    (masks.as_nonzero_of_known_size, "nonzero"),
]
ANY_OF_THE_TIES = ("topk", "kthvalue", "mode")  # PyTorch does not say which index it gives


class Comparing(TorchDispatchMode):
    """Holds a rule against each call of these overloads."""

    def __init__(self, rule, overloads):
        super().__init__()
        self.rule, self.overloads, self.count = rule, overloads, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if str(op).removeprefix("aten.").removesuffix(".default") in self.overloads:
            wanted = pytree.tree_leaves(result)
            try:
                got = pytree.tree_leaves(self.call(op._schema.arguments, args, kwargs or {}, wanted[0]))
            except CannotLower:
                return result
            got = [tensor.to(like.dtype) for tensor, like in zip(got, wanted, strict=True)]
            if self.overloads[0] in ANY_OF_THE_TIES and not (
                op is torch.ops.aten.topk.default and is_distinct(args[0])
            ):
                got, wanted = got[:1], wanted[:1]
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
            self.count += 1
        return result

    def call(self, formals, args, kwargs, result):
        given = {formal.name: formal.default_value for formal in formals} | kwargs
        given |= {formal.name: arg for formal, arg in zip(formals, args, strict=False)}
        given |= {"result_shape": result.shape, "result_dtype": result.dtype}
        parameters = inspect.signature(self.rule).parameters.values()
        named = {
            parameter.name: given[parameter.name]
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        return self.rule(*(given[formal.name] for formal in formals if not formal.kwarg_only), **named)


def is_distinct(x):
    return x.unique().numel() == x.numel()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
@pytest.mark.sweep
def test_a_rule_equals_its_op_on_all_samples(case):
    rule, overloads, *names = case
    comparing = Comparing(rule, overloads.split())
    torch.manual_seed(0)
    for info in (_opinfos()[name] for name in names or [overloads.split()[0].partition(".")[0]]):
        for dtype in (dtype for dtype in (torch.float32, torch.int64, torch.bool) if info.supports_dtype(dtype, "cpu")):
            for sample in info.sample_inputs("cpu", dtype):
                is_unsorted = info.name == "topk" and sample.args[3:] == (False,)
                if not is_unsorted and not (info.name == "sort" and sample.input.numel() > 2000):
                    with torch.inference_mode(), comparing:
                        info(sample.input, *sample.args, **sample.kwargs)
    assert comparing.count


def awkward(*shape):
    """Ties, NaN and both infinities."""
    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, 1, 2, -3])
    return values[torch.randint(9, shape, generator=torch.Generator().manual_seed(sum(shape)))]


@pytest.mark.parametrize("without", ["aten.sort", "aten.sort+aten.topk"])
def test_sorts_keep_ties_in_order_and_nan_last_at_any_length(without):
    def model(x, whole):
        return *x.sort(stable=True, dim=0), *x.sort(stable=True, dim=0, descending=True), *whole.sort(0)

    extremes = torch.tensor([2**63 - 1, -(2**63), 0, 5, 0, -(2**63)])
    calls = [(awkward(12, 3), extremes), (awkward(40, 3), extremes.flip(0))]
    check_rule(model, *calls, without=without, dynamic=[{0: Dim.DYNAMIC}, None])


@pytest.mark.parametrize("largest", [True, False])
def test_a_few_of_very_many_are_taken_one_by_one(largest):
    x = torch.cat([awkward(2, 3), torch.full((2, 1500), -INF if largest else NAN)], 1)
    got = sorting.take_the_best_by_ranks(x, 6, 1, largest, True)
    wanted = [part[:, :6] for part in x.sort(stable=True, dim=1, descending=largest)]
    torch.testing.assert_close(list(got), wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("model", "without"),
    [
        (lambda x: (x.argmax(0), *x.min(1)), "aten.argmax+aten.argmin+aten.min"),
        (lambda x: (*x.median(0), *x.nanmedian(0)), "aten.median+aten.nanmedian"),
        (lambda x: (*x.cummax(0), x.logcumsumexp(0)), "aten.cummax+aten.logcumsumexp"),
        (lambda x: ((x > 0).cumsum(0), x.cumprod(-2)), "aten.cumsum+aten.cumprod"),
        (lambda x: (x.flip(0), x.roll(2, 0), x.tril(), x.repeat(2, 1)), "aten.flip+aten.roll+aten.tril+aten.repeat"),
        (lambda x: torch.bucketize(x, torch.arange(-9.0, 11)), "aten.bucketize"),
        (lambda x: x.slice_scatter(x[1::2] * 2, 0, 1, None, 2), "aten.slice_scatter"),
    ],
)
def test_nan_and_ties_along_a_dynamic_axis(model, without):
    calls = [(awkward(8, 3),), (awkward(16, 3),), (awkward(6, 3).nan_to_num(0, 4, -4),)]
    check_rule(model, *calls, without=without, dynamic=[{0: Dim.DYNAMIC(max=16)}])


@pytest.mark.parametrize("without", ["aten.index+aten.index_put+aten.scatter", "aten.index+aten.index_put"])
def test_broadcast_and_negative_indices_with_gaps_between(without):
    def model(x, rows, columns):
        written = x.clone()
        written[:, rows, :, columns] = x[:, rows, :, columns] * 2
        return written, x[:, :, rows, columns], x.index_put((rows,), x[0], accumulate=True)

    check_rule(model, (torch.randn(2, 3, 4, 5), torch.tensor([[-1], [0]]), torch.tensor([4, -5, 2])), without=without)


@pytest.mark.parametrize("accumulate", [False, True])
def test_any_index_put_becomes_one_of_whole_rows(accumulate):
    x, indices, values = torch.randn(2, 3, 4), [None, torch.tensor([[-1], [0]]), torch.tensor([1, -1])], torch.randn(2)
    wanted = torch.ops.aten.index_put(x, indices, values, accumulate)
    torch.testing.assert_close(scattering.put_whole_rows(x, indices, values, accumulate), wanted)


def test_a_large_scatter_becomes_index_put():
    def model(x, index, values):
        return x.scatter_add(1, index, values), x.scatter(1, index[:, :1].expand(-1, 600), 7.0)

    args = (torch.randn(3, 2000), torch.randint(2000, (2, 600)), torch.randn(3, 700))
    check_rule(model, args, without="aten.scatter+aten.scatter_add")


def test_repeats_of_a_given_total():
    args = (torch.randn(4, 2), torch.tensor([2, 0, 3, 1]))
    check_rule(lambda x, n: x.repeat_interleave(n, 0, output_size=6), args, without="aten.repeat_interleave")


def test_embedding_bags_with_padding_and_empty_bags():
    def model(weight, index, offsets):
        bags = [F.embedding_bag(index, weight, offsets, mode=mode, padding_idx=-1) for mode in ("sum", "mean", "max")]
        return bags, F.embedding_bag(index, weight, offsets, mode="sum", per_sample_weights=index * 0.5)

    args = (torch.randn(5, 3), torch.tensor([0, 4, 2, 2, 4, 1]), torch.tensor([0, 2, 2, 4, 5]))
    check_rule(model, args, without="aten.embedding_bag")


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("nn.functional.embedding_bag", "aten.embedding_bag"),
        ("mode", "aten.mode"),
        ("scatter_reduce.amax", "aten.scatter_reduce"),
        ("take_along_dim", "aten.take_along_dim+aten.gather"),
        ("msort", "aten.msort+aten.sort"),
    ],
)
def test_opinfo_samples_go_through_the_pass(name, without):
    check_opinfo(name, without=without, count=2, where=lambda sample: "max_norm" not in sample.kwargs)
