"""Whether two results agree."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from lowering.verification.results import Comparison

# By the width of a real number. The default rtol, and the default atol as a share of the largest expected value.
_BY_DTYPE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_COARSE = 0.13  # float8


class Tolerance(NamedTuple):
    atol: float | None = None
    rtol: float | None = None
    error_bound: float = 0  # after a lossy pass, the relative error allowed of a whole output


def _as_real(item: Any) -> torch.Tensor:
    tensor = item if isinstance(item, torch.Tensor) else torch.tensor(item, dtype=torch.float64)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def compare(case: str, name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Comparison:
    """A complex tensor agrees with its real form, which has a last axis of 2."""
    if not all(isinstance(item, torch.Tensor | float) for item in (expected, actual)):
        same = type(expected) is type(actual) and expected == actual
        return Comparison(case, name, same, problem="" if same else f"is {actual!r:.40}, not {expected!r:.40}")
    want, got = _as_real(expected), _as_real(actual)
    if want.shape != got.shape:
        return Comparison(case, name, False, problem=f"has the shape {list(got.shape)}, not {list(want.shape)}")
    if want.dtype != got.dtype and (want.dtype, got.dtype) != (torch.float64, torch.float32):
        return Comparison(case, name, False, problem=f"has the dtype {got.dtype}, not {want.dtype}")
    default = _BY_DTYPE.get(got.dtype, _COARSE) if got.is_floating_point() else 0
    if not got.is_floating_point() and torch.equal(want, got):
        return Comparison(case, name, True)
    is_whole = not got.is_floating_point()
    want, got = want.double(), got.double()
    same_entries = (want == got) | (want.isnan() & got.isnan())
    error = torch.where(same_entries, 0, (want - got).abs()).nan_to_num(math.inf, math.inf)
    size = torch.where(want.isfinite(), want.abs(), 0)
    largest, peak = (float(it.max()) if it.numel() else 0.0 for it in (error, size))
    relative = float((error / (peak or 1)).norm() / (size / peak).norm()) if peak else math.inf if largest else 0.0
    if tolerance.error_bound and tolerance.atol is None and tolerance.rtol is None:
        relative = float((error > 0).double().mean()) if is_whole else relative
        bound = tolerance.error_bound
        return Comparison(case, name, relative <= bound, largest, relative, f"bound {bound:g}")
    atol = default * peak if tolerance.atol is None else tolerance.atol
    rtol = default if tolerance.rtol is None else tolerance.rtol
    ok = bool((error <= atol + rtol * size).all()) and not (is_whole and not atol and not rtol)
    return Comparison(case, name, ok, largest, relative, f"atol {atol:.2g}, rtol {rtol:.2g}")
