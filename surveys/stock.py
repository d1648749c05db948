"""The judge of `--target`: each back end's own converter and runtime, called as its docs say, against eager PyTorch.

Nothing here uses `lowering`. `RUNNERS[name]()` imports a back end and returns `run(program, args)`, which gives the
outputs of an `ExportedProgram`. Core ML cannot run on Linux, so its `run` only converts, and gives `Converted`.
Converters and runtimes can abort the process, so each case goes through `verdict`.
"""

import gc
import logging
import os
import signal
import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

RUNNERS = {}
_ENVIRONMENT = dict(CI="true", JAX_PLATFORMS="cpu", TQDM_DISABLE="1")  # CI=true turns OpenVINO's telemetry off


class Converted(NamedTuple):
    """What is known of a model that cannot be run."""

    are_integers: list[bool]  # by output


def _backend(load):
    def load_quietly():
        os.environ.update(_ENVIRONMENT)
        return load()

    RUNNERS[load.__name__] = load_quietly
    return load_quietly


@_backend
def onnx():
    import onnxruntime  # noqa: F401
    import onnxscript  # noqa: F401

    return lambda program, args: torch.onnx.export(program, dynamo=True, verbose=False)(*args)


@_backend
def executorch():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    def run(program, args):
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        loaded = Runtime.get().load_program(edge.to_executorch().buffer)
        return [output.clone() for output in loaded.load_method("forward").execute([x.contiguous() for x in args])]

    return run


@_backend
def litert():
    import litert_torch

    def run(program, args):  # the converter narrows 64-bit inputs
        narrow = {torch.int64: torch.int32, torch.float64: torch.float32}
        model = litert_torch.convert(program.module(check_guards=False), args)
        return model(*(x.to(narrow.get(x.dtype, x.dtype)) for x in args))

    return run


@_backend
def openvino():
    import openvino as ov

    def run(program, args):
        model = ov.compile_model(ov.convert_model(program), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return list(model([x.numpy() for x in args]).to_tuple())

    return run


@_backend
def coreml():
    import coremltools as ct

    def run(program, args):
        program = program.run_decompositions({})
        model = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
        kinds = [output.type.multiArrayType for output in model.get_spec().description.output]
        return Converted([kind.dataType == kind.INT32 for kind in kinds])

    return run


@cache
def prepare(name):
    """`RUNNERS[name]()`, for a process that goes on to fork a child for each case: quiet, and with its caches full."""
    os.environ.update(_ENVIRONMENT)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    _register_ops()
    run = RUNNERS[name]()
    tiny = torch.export.export(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),))
    if name == "onnx":
        torch.onnx.export(tiny, verbose=False)
    else:
        tiny.run_decompositions()
    gc.freeze()
    return run


def _register_ops():
    """Stock load needs every op that a file names."""
    import torch._dynamo
    import torch.ao.quantization.fx._decomposed  # noqa: F401
    import torchao  # noqa: F401
    import transformers.integrations.moe  # noqa: F401


def as_real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def compare(got, want, tolerance=2e-3):
    """Assert that each output is within `tolerance` of its largest finite magnitude. A back end may narrow a dtype.

    With None for a tolerance, as for random numbers, only the shapes count.
    """
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert len(got) == len(want), f"{len(got)} outputs for {len(want)}"
    for actual, expected in zip(got, want, strict=True):
        slack = (tolerance or 0) if expected.is_floating_point() or expected.is_complex() else 0
        actual, expected = as_real(torch.as_tensor(actual)).double(), as_real(expected).double()
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        if actual.numel() == expected.numel() == 1:
            actual = actual.reshape(expected.shape)
        assert actual.shape == expected.shape, f"the shape is {list(actual.shape)}, not {list(expected.shape)}"
        if tolerance is not None:
            torch.testing.assert_close(actual, expected, rtol=0, atol=slack * max(scale, 1e-2), equal_nan=True)


def cause(error):
    """The first error of a chain, on one line."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"


def attempt(run, path, args, expected, describe=cause, tolerance=2e-3):
    """Put a .pt2 file through a back end. The result is "ok", "refused CAUSE" or "wrong CAUSE"."""
    try:
        got = run(torch.export.load(path), tuple(args))
    except Exception as error:
        return f"refused {describe(error)}"
    try:
        if not isinstance(got, Converted):
            compare(got, expected, tolerance)
    except AssertionError as error:
        return f"wrong {describe(error)}"
    return "ok"


def verdict(work, seconds=300, *, quiet=True):
    """The text that `work` returns in a child process, or else "slow" or "crashed"."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            if quiet:
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, 1)
                os.dup2(nowhere, 2)
            with os.fdopen(write, "w") as pipe:
                pipe.write(work())
        finally:
            os._exit(0)
    os.close(write)
    with os.fdopen(read) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return text or ("slow" if status == -signal.SIGALRM else "crashed")
