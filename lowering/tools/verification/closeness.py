"""Whether two results agree. Default tolerances follow the dtype and the size of the expected values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lowering.tools.verification.results import Comparison

# Why a match may say little.
ZERO, NOT_FINITE, EMPTY, NOTHING = "all zero", "not finite anywhere", "empty", "None"
LOOSE = "within the tolerance of 0"
NOISE = "rounding noise about zero"
MOST_NOISE = 0.1  # no rounding excuses a relative error above this, unless the result is nothing but rounding
MOST_LOSS = 0.5  # a file states its own error bound, and one near 1 would let any output pass
COARSE_GAIN = 1024  # how much more the original is perturbed to tell rounding from chaos

_RTOL = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_PIECE = 1 << 16  # elements
_COARSE = 0.13  # float8
_MASKED_BELOW, _MASKED_ABOVE = -9e3, 1e9  # a fill such as -1e9 in logits says nothing of the size of the rest


class Tolerance(NamedTuple):
    atol: float | None = None
    rtol: float | None = None
    error_bound: float = 0  # after a lossy pass, the relative error allowed of a whole output

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.rtol is None


class Noise(NamedTuple):
    """What the original gives for one result when it rounds otherwise. An error like theirs is allowed."""

    runs: Sequence[Any] = ()
    coarse: Any = None  # with `COARSE_GAIN` times the rounding


def default_rtol(dtype: torch.dtype) -> float:
    return _RTOL.get(dtype, _COARSE) if dtype.is_floating_point else 0


def as_real(item: Any) -> torch.Tensor:
    """A complex tensor in the form that the `complex` pass gives it, with a last axis of 2."""
    tensor = item.to_dense() if isinstance(item, torch.Tensor) else torch.tensor(item, dtype=torch.float64)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_finite(item: Any) -> bool:
    return not isinstance(item, torch.Tensor | float) or bool(as_real(item).double().isfinite().all())


def is_close(first: Any, second: Any) -> bool:
    return compare("", "", first, second, Tolerance()).ok


def is_same(first: Any, second: Any) -> bool:
    return compare("", "", first, second, Tolerance(0, 0)).ok


class _Piece(NamedTuple):
    errors: torch.Tensor
    sizes: torch.Tensor  # of the expected values; 0 where they are not finite
    signal: torch.Tensor  # the same without mask fills


class Excess(NamedTuple):
    """Errors in units of what is allowed."""

    largest: float = 0
    position: int = 0
    elements: int = 0  # how many are above 1


class Distance:
    """How far one real tensor is from an expected one of its shape. NaN equals NaN.

    It works in float64 a piece at a time, since logits can take gigabytes.
    """

    def __init__(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        self._want, self._got = expected.flatten(), actual.flatten()
        self.largest = self.peak = error = signal = 0.0
        self._sampled_sizes: list[torch.Tensor] = []
        step = len(self._want) // _PIECE | 1
        for piece in self._pieces():
            largest, peak = _largest(piece.errors), _largest(piece.signal)
            self.largest, self.peak = max(self.largest, largest), max(self.peak, peak)
            error = math.hypot(error, _norm(piece.errors, largest))
            signal = math.hypot(signal, _norm(piece.signal, peak))
            self._sampled_sizes.append(piece.signal[piece.signal > 0][::step].clone())
        self.norm = error
        self.relative = 0.0 if not error else error / signal if 0 < signal < math.inf else math.inf

    def _pieces(self) -> Iterator[_Piece]:
        for ours, theirs in zip(self._want.split(_PIECE), self._got.split(_PIECE), strict=True):
            want, got = ours.double(), theirs.double()
            equal = (want == got) | (want.isnan() & got.isnan())
            errors = (want - got).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(equal, 0)
            sizes = want.abs().nan_to_num_(0, 0)
            is_masked = equal & ((want < _MASKED_BELOW) | (want >= _MASKED_ABOVE))
            yield _Piece(errors, sizes, sizes.masked_fill(is_masked, 0))

    def typical(self) -> float:
        """About the largest expected value, unless a few values tower over the rest."""
        sizes = torch.cat(self._sampled_sizes)
        return min(self.peak, 16 * float(sizes.kthvalue(len(sizes) // 4 + 1).values)) if len(sizes) else 0.0

    def excess(self, atol: float, rtol: float) -> Excess:
        worst, count = Excess(), 0
        for number, (errors, sizes, _) in enumerate(self._pieces() if self.largest else ()):
            ratios = (errors / (atol + rtol * sizes)).nan_to_num_(math.inf, math.inf).masked_fill_(errors == 0, 0)
            count += int((ratios > 1).sum())
            if (largest := _largest(ratios)) > worst.largest:
                worst = Excess(largest, number * _PIECE + int(ratios.argmax()))
        return worst._replace(elements=count)


def _norm(sizes: torch.Tensor, largest: float) -> float:
    """Scaled, so that no square overflows or vanishes."""
    return largest * float((sizes / largest).norm()) if 0 < largest < math.inf else largest


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def compare(
    case: str, name: str, expected: Any, actual: Any, tolerance: Tolerance, noise: Noise | None = None
) -> Comparison:
    row = Comparison(case, name, False)
    are_tensors = isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)
    if not (are_tensors or type(expected) is type(actual) is float):
        if type(expected) is type(actual) and expected == actual:
            return row._replace(ok=True, weakness=NOTHING if expected is None else "")
        return row._replace(problem=f"is {_describe(actual)}, not {_describe(expected)}")
    want, got = as_real(expected), as_real(actual)
    is_narrowed = tolerance.error_bound and {want.dtype, got.dtype} == {torch.float64, torch.float32}
    is_comparable = is_narrowed or (not tolerance.is_default and want.is_floating_point() and got.is_floating_point())
    if want.shape != got.shape or (want.dtype != got.dtype and not is_comparable):
        return row._replace(problem=f"is {_describe(actual)}, not {_describe(expected)}")
    # A Python float is a double, but most often it was read from a float32 tensor.
    dtype = got.dtype if isinstance(actual, torch.Tensor) else torch.float32
    distance = Distance(want, got)
    row = row._replace(max_error=distance.largest, relative_error=distance.relative, weakness=_describe_blank(want))
    bound = tolerance.error_bound if tolerance.is_default else 0
    others = [other for other in map(as_real, noise.runs if noise else ()) if other.shape == want.shape]
    if not dtype.is_floating_point and not tolerance.atol and not tolerance.rtol:
        flipped = max((float((want != other).double().mean()) for other in others), default=0)
        return _compare_integers(row, want, got, bound + min(2 * flipped, MOST_NOISE) if bound else 0)
    rtol = default_rtol(dtype) if tolerance.rtol is None else tolerance.rtol
    atol = default_rtol(dtype) * distance.typical() if tolerance.atol is None else tolerance.atol
    excess = distance.excess(atol, rtol)
    row = row._replace(ok=excess.largest <= 1, tolerance=f"atol {atol:.2g}, rtol {rtol:.2g}")
    if not tolerance.is_default:
        if distance.peak and distance.peak <= atol + rtol * distance.peak:
            row = row._replace(weakness=LOOSE)
    elif bound or not row.ok or distance.relative > rtol:
        spreads = [spread for other in others if (spread := Distance(want, other)).norm < math.inf]
        margin = 4 if dtype.itemsize > 2 else 2
        relative = max((spread.relative for spread in spreads if spread.relative < math.inf), default=0)
        allowed = min(margin * relative, MOST_NOISE)
        ok = distance.relative <= bound + max(rtol, allowed)
        if bound:
            rounding = f" + rounding noise {allowed:.2g}" if allowed > rtol else ""
            row = row._replace(ok=ok, tolerance=f"bound {bound:.3g}{rounding}")
        else:
            peak = margin * max((spread.excess(atol, rtol).largest for spread in spreads), default=0)
            ok = ok and excess.largest <= max(1, peak)
            row = row._replace(ok=ok, tolerance=f"rounding noise {allowed:.2g}" if ok else row.tolerance)
        if not ok and noise and _is_only_rounding(want, spreads, noise.coarse):
            limit = margin * max(spread.largest for spread in spreads)
            if distance.largest <= limit and distance.norm <= margin * max(spread.norm for spread in spreads):
                row = row._replace(ok=True, tolerance=f"rounding noise, atol {limit:.2g}", weakness=NOISE)
    return row if row.ok else row._replace(worst=_describe_worst(want, got, excess))


def _is_only_rounding(want: torch.Tensor, spreads: Sequence[Distance], coarse: Any) -> bool:
    """Whether other rounding moves a result by about all that it is, and more rounding moves it further.

    A chaotic result also moves by all that it is, but no further, and is not near zero.
    """
    if coarse is None or as_real(coarse).shape != want.shape or not any(spread.relative >= 0.5 for spread in spreads):
        return False
    return 4 * max(spread.norm for spread in spreads) <= Distance(want, as_real(coarse)).norm < math.inf


def _compare_integers(row: Comparison, want: torch.Tensor, got: torch.Tensor, bound: float) -> Comparison:
    """Integers and booleans are equal or not. After a lossy pass, a share of them may differ."""
    differs = (want != got).flatten()
    if not differs.any():
        return row._replace(ok=True, tolerance="exact")
    count = int(differs.count_nonzero())
    share = count / len(differs)
    row = row._replace(ok=share <= bound, max_error=max(row.max_error, 1), relative_error=share)
    row = row._replace(tolerance=f"bound {bound:.3g}" if bound else "exact")
    excess = Excess(math.inf, int(differs.byte().argmax()), count)
    return row if row.ok else row._replace(worst=_describe_worst(want, got, excess))


def _describe_blank(expected: torch.Tensor) -> str:
    if not expected.numel():
        return EMPTY
    if not expected.is_floating_point():
        return ""
    numbers = expected.float() if expected.dtype.itemsize == 1 else expected
    if bool(numbers.nan_to_num(0, 0, 0).any()):
        return ""
    return ZERO if bool(numbers.isfinite().any()) else NOT_FINITE


def _describe_worst(want: torch.Tensor, got: torch.Tensor, excess: Excess) -> str:
    index = [int(at) for at in torch.unravel_index(torch.tensor(excess.position), want.shape)] if want.dim() else []
    found, wanted = (tensor[tuple(index)].item() for tensor in (got, want))
    digits = ".17g" if want.dtype == torch.float64 else ".8g" if want.is_floating_point() else ""
    values = f"{found:{digits}}, not {wanted:{digits}}"
    if not index:
        return f"it is {values}"
    count = excess.elements
    share = f"{count:,} of {want.numel():,} elements are off" if count else "the whole is off by more than rtol"
    return f"{share}; {index} is {values}"


def _describe(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
    return f"{item!r:.40}"
