"""Export a vision tower with its grid held concrete, so that its loops and `tolist` calls just run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from lowering.errors import BadInput, CannotLower

_FACTORIES = (torch.arange, torch.tensor, torch.as_tensor, torch.zeros, torch.ones, torch.full, torch.linspace)


class _Concrete(TorchFunctionMode):
    """While export traces, computes for real what depends on real tensors alone.

    A real tensor that meets a traced one becomes a constant of the program. Floating results of factories are
    left to be traced, since a tower may go on to write activations into them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        traced = (FakeTensor, FunctionalTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
        if (operands or func in _FACTORIES) and not any(isinstance(leaf, traced) for leaf in leaves):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                result = func(*args, **kwargs)
            if operands or not result.is_floating_point():
                return result
        return func(*args, **kwargs)


def likely_pixels(tower: torch.nn.Module, patches: int) -> list[torch.Tensor]:
    """Samples in the shapes that towers take: for each patch a flat row or a small image, or all in one strip."""
    kinds = (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)
    weights = {name: module.weight for name, module in tower.named_modules() if isinstance(module, kinds)}
    if not weights:
        raise BadInput("the tower has no patch embedding that shows the shape of its pixels", hint="pass pixels=")
    weight = weights[min(weights, key=lambda name: "patch" not in name)].detach()
    pixels = torch.randn(patches, *weight.shape[1:], generator=torch.Generator().manual_seed(0)).to(weight)
    if pixels.dim() == 2:
        return [pixels, pixels[None]]
    return [pixels.flatten(1), pixels, pixels[None], pixels.movedim(0, -2).flatten(-2)[None]]


def grid_parameter(tower: torch.nn.Module) -> str:
    parameters = list(inspect.signature(tower.forward).parameters)
    name = next((name for name in parameters[1:] if "grid" in name or name == "target_sizes"), None)
    if name is None or "input_ids" in parameters:
        what = "is a whole model" if name else "takes no grid_thw"
        raise BadInput(f"{type(tower).__name__} {what}", hint="pass the tower, such as model.model.visual")
    return name


def export(
    tower: torch.nn.Module,
    grid: torch.Tensor,
    spelling: str,
    samples: Sequence[torch.Tensor],
    constants: Mapping[str, Any],
) -> ExportedProgram:
    """The first of the sample pixels that the tower takes is used. The tower is left as it was."""
    name, signature = grid_parameter(tower), inspect.signature(tower.forward)
    parameters = list(signature.parameters)
    try:
        signature.bind(None, **{name: grid}, **constants)
    except TypeError as error:
        hint = "pass the tower's further arguments by keyword"
        raise BadInput(f"{type(tower).__name__}: {error}", hint=hint) from None
    grid = grid.to(samples[0].device)
    errors = []
    with _for_inference(tower), _with_constants(tower, constants), _with_grid(tower, name, grid, spelling):
        for pixels in samples:
            args, kwargs = ((pixels, grid.clone()), {}) if parameters[1] == name else ((pixels,), {name: grid.clone()})
            try:
                return torch.export.export(tower, args, kwargs, strict=False)
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                errors.append(f"with pixels of the shape {list(pixels.shape)}: {error}".partition("\n")[0])
                cause = error
    hint = "check that the grid divides by the merge size, or pass pixels="
    raise CannotLower(
        "\n  ".join([f"the tower does not export for the grid {spelling}", *errors]), hint=hint
    ) from cause


@contextlib.contextmanager
def _for_inference(tower: torch.nn.Module) -> Iterator[None]:
    """In evaluation mode, and with PyTorch's own attention in place of a kernel that a back end would lack."""
    modes = {module: module.training for module in tower.modules()}
    config: Any = getattr(tower, "config", None)
    attention = getattr(config, "_attn_implementation", None)
    is_foreign = attention not in (None, "eager", "sdpa")
    try:
        tower.eval()
        if is_foreign:
            config._attn_implementation = "sdpa"
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        if is_foreign:
            config._attn_implementation = attention


@contextlib.contextmanager
def _with_constants(tower: torch.nn.Module, constants: Mapping[str, Any]) -> Iterator[None]:
    """Export checks its arguments against the signature of `forward`, before any hook could add to them."""
    own = vars(tower).get("forward")
    if constants:
        vars(tower)["forward"] = functools.partial(tower.forward, **constants)
    try:
        yield
    finally:
        vars(tower).pop("forward", None)
        if own is not None:
            vars(tower)["forward"] = own


@contextlib.contextmanager
def _with_grid(tower: torch.nn.Module, name: str, grid: torch.Tensor, spelling: str) -> Iterator[None]:
    """Hooks, unlike a wrapper, keep the names of the arguments and the paths of the modules."""
    tracing = contextlib.ExitStack()

    def before(_: Any, args: Any, kwargs: Any) -> Any:
        given = args[1] if len(args) > 1 else kwargs[name]
        torch._assert_async((given == grid).all(), f"this program was exported for the grid {spelling} alone")
        tracing.enter_context(_Concrete())
        return args[:1], {**kwargs, name: grid}

    def after(_: Any, args: Any, output: Any) -> Any:
        tracing.close()
        return dict(output) if isinstance(output, Mapping) else output  # stock load knows no ModelOutput

    with (
        tower.register_forward_pre_hook(before, with_kwargs=True),
        tower.register_forward_hook(after, always_call=True),
    ):
        yield
