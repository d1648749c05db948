"""Writes `lowering/targets/rules.txt` from the catalogue: `python -m tests.targets.rule_table`.

Each op gets small arguments that are guessed from its schema, and each rule that takes them is traced.
"""

import itertools
import re

import torch

from lowering.analysis.memory import Memory
from lowering.bridge import decompositions, exported, operators
from lowering.ir import ops
from lowering.ir.graph import Graph
from lowering.ir.ops.schemas import packets_from
from lowering.ir.types import DType, MemoryFormat, TensorType
from lowering.rewrite import catalogue
from lowering.rewrite.tracer import Tracer
from lowering.targets import forecast
from tests.programs import Function

# No export for inference holds these.
LEFT_OUT = re.compile("backward|_foreach|sparse|nested|cudnn|miopen|mkldnn|_mps|fbgemm|dimname|Dimname|_names|_test")
# No guess suits these, and PyTorch defines them by kernels that have no rule.
DEAD_ENDS = re.compile(r"linalg_cond|\.lu_solve|orgqr|nuclear_norm|ctc_loss|histogramdd|aten.*quantized_|sobol")
SHAPES = [(4, 4), (4,), (4, 4, 4), (4, 4, 4, 4), (4, 4, 4, 4, 4)]
GROUPED = {"self": (16, 16), "mat2": (2, 16, 16), "offs": (2,)}
# The custom ops that have rules, and an op of PyTorch's with the same arguments.
CUSTOM = {"transformers.grouped_mm_fallback.default": "aten._grouped_mm.default"}
INDICES = re.compile("index|indices|offsets|target|repeats|zero_point")
VECTORS = re.compile("bias|running_|offsets|boundaries|scales|zero_points")
WANTED = [("min", "clamp"), ("min", "clip"), ("dtype", "_to_copy"), ("dtype", "to")]  # though they are optional
TEXTS = {"reduce": "sum", "mode": "constant", "equation": "ij,jk->ik", "padding": "same", "rounding_mode": "floor"}


def candidates():
    packets = sorted(packets_from("aten.", "prims.", "quantized_decomposed.", "torchao."))
    schemas = (schema for packet in packets for schema in ops.overloads(packet))
    return [schema.op for schema in schemas if not schema.is_mutable and not LEFT_OUT.search(schema.op)]


def own_rules(op):
    return catalogue.load()._by_op.find_all(op)


def guess(op, formal, graph, shape, dtype, is_plain):
    """`is_plain` leaves out what is optional, and makes every tensor alike."""
    name, kind, length = formal.name, *re.match(r"(\w+)\??(?:\[(\d*)\])?", formal.type).groups()
    if kind == "Tensor":
        if op == "aten._grouped_mm.default":
            shape, dtype = GROUPED[name], DType.int32 if name == "offs" else DType.bfloat16
        elif name in ("mask", "condition"):
            dtype = DType.bool
        elif INDICES.search(name):
            dtype = DType.int64
        if not is_plain and (VECTORS.search(name) or INDICES.search(name)):
            shape = (4,)
        tensor = graph.new_value(name, TensorType.dense(dtype, shape))
        return tensor if length is None else (tensor,) if INDICES.search(name) else (tensor, tensor)
    if kind in ("int", "SymInt"):
        axes = [other for other in ops.schema(op).parameters if re.match("dim|axis", other)]
        number = axes.index(name) if name in axes else 1
        if length is None:
            return number
        if name == "stride" and "strided" in op:
            return TensorType.dense(dtype, shape).strides
        if name in ("size", "shape", "sizes", "input_size"):
            return shape
        return (
            tuple(range(len(shape)))[::-1] if name == "dims" else (number,) * int(length or (2 if "pad" in name else 1))
        )
    simple = {"Scalar": 2, "float": 0.5, "bool": False, "ScalarType": DType.float16, "str": TEXTS.get(name, "")}
    found = (simple | {"MemoryFormat": MemoryFormat.contiguous_format}).get(kind)
    return found if length is None else (found,) * int(length or 2)


class Table:
    def __init__(self):
        program = exported.from_exported(torch.export.export(Function(torch.sin), (torch.ones(1),)))
        self._tracer, self._memory = Tracer(program), Memory.declared(program)

    def samples(self, op):
        """A node for each guess that the op accepts, simplest first."""
        formals = ops.schema(op).parameters.values()
        for dtype, shape, is_plain in itertools.product((DType.float32, DType.int8), SHAPES, (True, False)):
            graph, given = Graph(), {}
            for formal in formals:
                is_wanted = formal.name in ("output_size", "offs") or (formal.name, op.split(".")[1]) in WANTED
                if is_wanted or not (formal.has_default or formal.type.endswith("?")):
                    given[formal.name] = guess(op, formal, graph, shape, dtype, is_plain)
                    if formal.name == "output_size" and formal.type.endswith("[]?"):
                        given[formal.name] = (2,) * (len(shape) - 2)
                elif not formal.is_keyword_only or not formal.has_default:
                    given[formal.name] = formal.default
            args = [given.pop(formal.name) for formal in formals if not formal.is_keyword_only]
            try:
                template, _ = self._tracer.trace(operators.call, (op, args, given), {})
            except Exception:  # a wrong guess, which PyTorch refuses with any kind of error
                continue
            yield from (node for node in template.graph if node.op == op)

    def trace_rules(self, node, matchers):
        for matcher in matchers:
            try:
                if (match := matcher(node, self._memory)) is None:
                    continue
                template, _ = self._tracer.trace(match.function, match.args, match.kwargs)
            except Exception:  # it declines, or the guess is one that only fake tensors accept
                continue
            called = {inner.op for inner in template.graph}
            if not (match.adjusts and node.op in called):
                yield " ".join(sorted(op.removeprefix("aten.") for op in called)) or forecast.NO_OP

    def rules_of(self, op):
        """What follows the op in its line; None if it has no rule."""
        if (node := next(self.samples(CUSTOM.get(op, op)), None)) is None:
            return (
                forecast.UNTRACED
                if own_rules(op) or (decompositions.has_step(op) and not DEAD_ENDS.search(op))
                else None
            )
        node.retarget(op)
        rules = list(dict.fromkeys(self.trace_rules(node, catalogue.load().matchers_of(node))))
        if own_rules(op) and not ops.is_core(op) and not list(self.trace_rules(node, own_rules(op))):
            rules.append(forecast.UNTRACED)
        node.retarget(CUSTOM.get(op, op))  # the tracer keeps the sample, and the other op will ask for it too
        return " | ".join(rules) if rules else None


def main():
    table = Table()
    found = ((op, table.rules_of(op)) for op in (*candidates(), *CUSTOM))
    lines = [f"{op.removeprefix('aten.')}: {rules}" for op, rules in found if rules is not None]
    head = "# Written by `python -m tests.targets.rule_table` from the catalogue and PyTorch's decompositions"
    forecast.TABLE.write_text("\n".join([head, *lines, ""]), encoding="ascii")


if __name__ == "__main__":
    main()
