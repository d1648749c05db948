"""Find the cases of a program that made a converter fail, so that the rest can be tried again at once.

This reads the converters' internals and messages. If one changes, the search only gets slower: it falls back on halves.
"""

from __future__ import annotations

import os
import pkgutil
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import torch

from lowering.ir import ops

_COREML = "coremltools.converters.mil.frontend.torch"
# What converts one node. If it fails, the converter is made to go on, so that one try finds all such nodes.
_STEPS = {
    "onnx": [("torch.onnx._internal.exporter._core", "_handle_call_function_node_with_lowering")],
    "litert": [("litert_torch.backend.export:LoweringInterpreter", "run_node")],
    "coreml": [
        (f"{_COREML}.internal_graph:InternalTorchIRNode", "from_exir_node"),
        (f"{_COREML}.ops", "convert_single_node"),
    ],
}
# Messages that name ops: those of which every call fails, and those of which some call did.
_LACKING = re.compile(
    r"Operator torch\._ops\.\S+ is not in Core ATen|Missing out variants: .*|kernel '\S+' not found"
    r"|No conversion rule found for operations: .*"
)
_FAILING = re.compile(r"KernelCall failed .*|Conversion is failed for: .*|Operator: <EdgeOpOverload: \S+")
_LOCATED = re.compile(r'case(\d+)"?:1:0\)*: error: (.*)')
_INTERPRETED = re.compile(r"Node number (\d+)")
_OP = re.compile(r"\b(?:aten|prims|quantized_decomposed|torchao|dim_order_ops)(?:::|\.)(\w+?)(?:_copy)?\b(\.\w+)?")
_CASE = re.compile(r"case(\d+)")


def _chain(error: BaseException | None) -> list[BaseException]:
    """The error and its causes, the first cause first."""
    return [*_chain(error.__cause__), error] if error else []


def cause(error: BaseException) -> str:
    first = _chain(error)[0]
    return f"{type(first).__name__}: {' '.join(str(first).split())[:260]}"


def read_log(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")


def _case_of(node: Any) -> int | None:
    """Of an fx node, or of Core ML's copy of one."""
    if type(node).__name__ not in ("Node", "InternalTorchIRNode") or not isinstance(node.meta, dict):
        return None
    found = _CASE.search(str(node.meta.get("nn_module_stack")))
    return int(found[1]) if found else None


def _locals_of(error: BaseException) -> Iterator[Any]:
    """Those of the innermost frame come first, and of each frame the last."""
    for link in _chain(error):
        for frame, _ in reversed(list(traceback.walk_tb(link.__traceback__))):
            yield from reversed(list(frame.f_locals.values()))


def _calls_in_last_graph(error: BaseException) -> dict[tuple[str, str], set[int]]:
    """The cases that call each op, by its name and overload, after the converter's own decompositions."""
    for item in _locals_of(error):
        with suppress(Exception):
            if type(item).__name__ == "EdgeProgramManager":
                item = item.exported_program()
            elif type(item).__name__ == "TorchFXPythonDecoder":
                item = item.pt_module
            if isinstance(item, torch.fx.GraphModule | torch.export.ExportedProgram):
                calls: dict[tuple[str, str], set[int]] = {}
                for node in item.graph.nodes:
                    if (op := _OP.search(str(node.target))) and (case := _case_of(node)) is not None:
                        calls.setdefault((op[1], op[2]), set()).add(case)
                return calls
    return {}


def _may_be_core(name: str) -> bool:
    schemas = ops.overloads(f"aten.{name}")
    return not schemas or any(ops.is_core(schema.op) for schema in schemas)


def _run_onnx_parts(program: Any, args: Sequence[torch.Tensor], counts: Sequence[int]) -> dict[int, str]:
    """ONNX Runtime stops at the first node that it refuses, but starts quickly, so each case is cut out and run."""
    import onnx.utils
    import onnxruntime

    model, guilty, start = program.model_proto, {}, 1
    extractor, outputs = onnx.utils.Extractor(model), [value.name for value in model.graph.output]
    feeds = {value.name: arg for value, arg in zip(model.graph.input, args, strict=True)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for case, count in enumerate(counts):
        part = extractor.extract_model(list(feeds), outputs[start : start + count])
        start += count
        arrays = {name: arg.numpy() for name, arg in feeds.items()}
        try:
            onnxruntime.InferenceSession(part.SerializeToString(), options).run(None, arrays)
        except Exception as error:
            if "InitializeStateFromModelFile" not in str(error):  # the cutting's fault: the part is a constant
                guilty[case] = cause(error)
    return guilty


class Witness:
    """Watches a conversion, in a process that does nothing else. `log` is where that process's output goes."""

    def __init__(self, backend: str, log: IO[bytes]) -> None:
        self._log, self._guilty = log, dict[int, str]()
        for path, name in _STEPS.get(backend, ()):
            with suppress(ImportError, AttributeError):
                owner = pkgutil.resolve_name(path)
                setattr(owner, name, self._going_on(getattr(owner, name)))

    def _going_on(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def convert_node(*args: Any, **kwargs: Any) -> Any:
            case = next((case for case in map(_case_of, (*args, *kwargs.values())) if case is not None), None)
            if case is not None and args and isinstance(args[-1], torch.fx.Node):  # so that MLIR's errors name the case
                args[-1].stack_trace = f'File "case{case}", line 1, in forward\n  -'
            try:
                return None if case in self._guilty else step(*args, **kwargs)
            except Exception as error:
                if case is None:
                    raise
                self._guilty[case] = cause(error)
                return None

        return convert_node

    def __enter__(self) -> None:
        self._guilty.clear()
        self._log.seek(0)
        self._log.truncate()

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        if self._guilty and error_class is None:
            raise RuntimeError("a node was not converted")

    def explain(self, error: BaseException) -> str:
        logged = re.findall(r"^\[\w+\.cpp:\d+\] .*", read_log(self._log), re.MULTILINE)
        return " ".join([cause(error), *(line for line in logged if re.search("fail|Unhandled|not ", line))][:3])

    def accuse(
        self, error: BaseException, args: Sequence[torch.Tensor], counts: Sequence[int]
    ) -> tuple[dict[int, str], set[int]]:
        """The cases that surely fail, with why, and others of which one may. `counts` are the cases' outputs."""
        if self._guilty:
            return dict(self._guilty), set()
        text = "\n".join(map(str, _chain(error)))
        guilty, suspects = {}, set()
        calls, heard = _calls_in_last_graph(error), f"{text}\n{read_log(self._log)}"
        for pattern in (_FAILING, _LACKING):
            for op in _OP.findall(" ".join(pattern.findall(heard))):
                overloads = [op] if op in calls else [other for other in calls if other[0] == op[0]]
                callers = set().union(*(calls[overload] for overload in overloads))
                suspects |= callers
                if pattern is _LACKING and len(overloads) == 1:
                    guilty |= dict.fromkeys(callers, f"no kernel for {''.join(op)}")
                elif len(callers) == 1:
                    guilty |= dict.fromkeys(callers, self.explain(error))
        for number, message in _LOCATED.findall(heard):
            guilty[int(number)] = message[:260]
        if "is not in Core ATen" in text:  # it names only the first
            suspects.update(*(callers for (name, _), callers in calls.items() if not _may_be_core(name)))
        if guilty or suspects:
            return guilty, suspects
        for item in _locals_of(error):
            if type(item).__name__ == "ONNXProgram":
                with suppress(Exception):
                    return _run_onnx_parts(item, args, counts), set()
            elif (number := _INTERPRETED.search(text)) and hasattr(item, "_get_op_details"):
                outputs = item._get_op_details(int(number[1]))["outputs"]
                names = " ".join(tensor["name"] for tensor in item.get_tensor_details() if tensor["index"] in outputs)
                return {}, {int(number) for number in _CASE.findall(names)}
            elif (case := _case_of(item)) is not None:  # it may be left over from a loop that ended well
                return {}, {case}
        return {}, {int(number) for number in _CASE.findall(text)}
