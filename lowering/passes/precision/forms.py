"""A value in the forms that its users need: in its own dtype, or narrow and divided by a power of two."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from lowering.archive.blobs import Bytes, ComputedBlob
from lowering.bridge import tensors
from lowering.ir import elements
from lowering.ir.graph import Argument, Node, Value
from lowering.ir.program import Data, Program
from lowering.ir.types import DType, TensorType
from lowering.ir.views import inverse
from lowering.passes.precision.masks import Masks
from lowering.rewrite.editor import Editor

Exponent = int | None  # a narrow tensor holds its value over 2 ** this; None for a tensor in its own dtype
_MOST_SHIFT = 14  # so that a factor is a normal float16
_SLAB_BYTES = 1 << 22


class Forms:
    def __init__(self, editor: Editor, narrow: DType, masks: Masks) -> None:
        self._editor, self._program, self._narrow, self._masks = editor, editor.program, narrow, masks
        self.exponents: dict[Value, Exponent] = {}
        self.casts = self.shifts = 0
        self._own_dtypes: dict[Value, DType] = {}
        self._made: dict[tuple[Value, Exponent], Value] = {}
        self._stored: dict[Hashable, Data] = {}

    def relabel(self, value: Value, exponent: int) -> None:
        """Its node now gives it narrow."""
        self.exponents[value], self._own_dtypes[value] = exponent, value.tensor.dtype
        value.type = replace(value.tensor, dtype=self._narrow)

    def is_stored(self, value: Value) -> bool:
        """Then it can be had at any exponent for nothing."""
        return bool(self._program.weight_of(value)) and self._program.inputs[value].target not in self._written

    @property
    def _written(self) -> set[str]:
        return {spec.target for spec in self._program.outputs}

    def get(self, value: Value, exponent: Exponent, before: Node) -> Value:
        if exponent == self.exponents.get(value):
            return value
        if (value, exponent) not in self._made:
            self._made[value, exponent] = self._make(value, exponent, before)
        return self._made[value, exponent]

    def _make(self, value: Value, exponent: Exponent, before: Node) -> Value:
        now = self.exponents.get(value)
        if exponent is None:
            return self._shift(self._cast(value, self._own_dtypes[value], before), now or 0, before)
        if now is not None:
            return self._shift(value, now - exponent, before)
        if self.is_stored(value):
            return self._program.add_weight(value.name, self._store(value, exponent))
        if value in self._masks:
            value = self._add("aten.clamp.default", value, {"min": -self._masks.fill, "max": self._masks.fill}, before)
        return self._cast(self._shift(value, -exponent, before), self._narrow, before)

    def _add(self, op: str, value: Value, options: dict[str, object], before: Node) -> Value:
        arguments = [Argument("self", value), *(Argument(name, arg, name == "dtype") for name, arg in options.items())]
        like = value.producer if before.op == "output" else before
        node = self._program.graph.add(op, arguments, value.type, before=before, like=like)
        was = node.result.type = replace(value.tensor, dtype=options.get("dtype", value.tensor.dtype))  # type: ignore[arg-type]
        if was.offset or not was.is_contiguous:  # a copy of a view may lie otherwise
            (node.result.type,) = self._editor.tracer.infer(node)
            self._editor.note_strides(node.result, was)
        return node.result

    def _cast(self, value: Value, dtype: DType, before: Node) -> Value:
        if value.tensor.dtype is dtype:
            return value
        self.casts += 1
        return self._add("aten._to_copy.default", value, {"dtype": dtype}, before)

    def _shift(self, value: Value, bits: int, before: Node) -> Value:
        while bits:
            step = max(-_MOST_SHIFT, min(bits, _MOST_SHIFT))
            value, bits = self._add("aten.mul.Tensor", value, {"other": 2.0**step}, before), bits - step
            self.shifts += 1
        return value

    def _store(self, value: Value, exponent: int) -> Data:
        data = self._program.data_of(value)
        order, bound = data.type.axis_order, self._masks.fill if value in self._masks else None
        source = Data(data.type.permuted(order), data.blob)

        def produce() -> Iterator[Bytes]:
            for piece in elements.pieces(source, _SLAB_BYTES):
                wide = torch.frombuffer(bytearray(piece), dtype=tensors.to_torch(source.type.dtype)).float()
                wide = wide * 2.0**-exponent if bound is None else wide.clamp(-bound, bound)
                yield tensors.bytes_of(wide.to(tensors.to_torch(self._narrow)))

        narrow = TensorType.dense(self._narrow, source.type.shape, data.type.device)
        new = Data(narrow.permuted(inverse(order)), ComputedBlob(narrow.nbytes, produce))
        return self._stored.setdefault((data.identity, exponent, bound), new)

    def restore_names(self) -> None:
        """A weight that is now read only narrow takes its old name again, and so do those that were tied to it."""
        program: Program = self._program
        renamed: dict[Hashable, Data] = {}
        copies = []
        for (value, _), copy in self._made.items():
            if program.weight_of(copy) and not value.uses and value.tensor.dtype is not self._narrow:
                renamed[program.data_of(value).identity] = program.data_of(copy)
                was = value.tensor
                program.set_weight(value, program.data_of(copy))
                self._editor.note_strides(value, was)
                copy.replace_uses(value)
                copies.append(copy)
        program.remove_weights(copies)
        for value in program.weight_inputs:
            weight = program.weight_of(value)
            if not value.uses and self.is_stored(value) and weight and weight.data and weight.data.identity in renamed:
                program.set_weight(value, renamed[weight.data.identity])
