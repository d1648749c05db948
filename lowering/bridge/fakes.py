"""Fake tensors: a type that torch's ops accept, with no data."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lowering.bridge import operators, tensors
from lowering.bridge.shapes import Shapes
from lowering.errors import CannotLower
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node, Opaque, Operator, Value
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.program import Program
from lowering.ir.types import CPU, Device, DType, Layout, LiteralType, MemoryFormat, ScalarType, TensorType, Type

SYMBOLIC = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


class Fakes:
    """Converts types and literals both ways. An accelerator stands as "meta", so that no driver is needed."""

    def __init__(self, program: Program) -> None:
        self.shapes = Shapes(program)
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_fallback_kernels=False, allow_non_fake_inputs=True)
        self.accelerator: Device | None = None

    def _device(self, device: Device) -> torch.device:
        if device.kind == "cpu":
            return torch.device("cpu")
        seen = self.accelerator
        if seen and (seen.kind != device.kind or None not in (seen.ordinal, device.ordinal) and seen != device):
            raise CannotLower(f"it spans the devices {seen} and {device}")
        if seen is None or seen.ordinal is None:
            self.accelerator = device
        return torch.device("meta")

    def device_of(self, device: torch.device) -> Device:
        return CPU if device.type == "cpu" else self.accelerator or Device(device.type, device.index)

    def of_type(self, value_type: Type) -> Any:
        """Call it under `mode`."""
        if isinstance(value_type, TensorType):
            if value_type.layout is not Layout.strided:
                raise CannotLower(f"it has an operand with the layout {value_type.layout}")
            shape = [self.shapes.to_torch(size) for size in value_type.shape]
            strides = [self.shapes.to_torch(stride) for stride in value_type.strides]
            with self.shapes.trusted():
                dtype, device = tensors.to_torch(value_type.dtype), self._device(value_type.device)
                fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                offset = value_type.offset
                return fake if offset == 0 else fake.as_strided(shape, strides, self.shapes.to_torch(offset))
        if isinstance(value_type, ScalarType):
            return self.shapes.to_torch(value_type.value, value_type.kind)
        if isinstance(value_type, LiteralType):
            return value_type.value
        raise CannotLower(f"it has an operand that is an object of the class {value_type}")

    def what_is_returned(self, node: Node) -> Literal["new memory", "the operand", "a view"]:
        """By eager PyTorch, at the sample's sizes. Where in doubt, a view.

        This runs PyTorch's C++ definitions. Its Python ones, which a trace runs, copy where those do not.
        """

        def fake(leaf: Any) -> Any:
            return self.of_type(leaf.type) if type(leaf) is Value else self.of_literal(leaf)

        def storages(tree: Any) -> set[int]:
            return {leaf.untyped_storage()._cdata for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)}

        self.accelerator = None
        try:
            with torch.inference_mode(False), self.mode, self.shapes.trusted():
                args, kwargs = map_leaves((node.args, node.kwargs), fake)
                result = operators.call(node.op, args, kwargs)
        except (CannotLower, RuntimeError):
            return "a view"
        if args and result is args[0]:
            return "the operand"
        return "new memory" if storages(result).isdisjoint(storages((args, kwargs))) else "a view"

    def type_of(self, fake: Any) -> Type:
        if not isinstance(fake, torch.Tensor):
            kind: Any = SYMBOLIC.get(type(fake)) or type(fake).__name__
            return ScalarType(kind, self.shapes.from_torch(fake))
        if fake.layout != torch.strided:
            raise CannotLower(f"it makes a tensor with the layout {fake.layout}")
        size: Any = self.shapes.from_torch
        shape, strides = tuple(map(size, fake.shape)), tuple(map(size, fake.stride()))
        dtype, device = tensors.from_torch(fake.dtype), self.device_of(fake.device)
        return TensorType(dtype, shape, strides, size(fake.storage_offset()), device)

    def of_literal(self, literal: Any) -> Any:
        if isinstance(literal, DType | Layout | MemoryFormat):
            return tensors.to_torch(literal)
        if isinstance(literal, Opaque):
            raise CannotLower("it has an argument of a kind from a newer PyTorch")
        if isinstance(literal, Sym):
            return self.shapes.to_torch(literal)
        if isinstance(literal, Operator):
            return operators.resolve(literal.target.removeprefix("torch.ops."))
        return self._device(literal) if isinstance(literal, Device) else literal

    def literal_of(self, literal: Any) -> Any:
        """A symbolic number becomes a `Sym`."""
        if isinstance(literal, torch.dtype | torch.layout | torch.memory_format):
            return tensors.from_torch(literal)
        if type(literal) in SYMBOLIC:
            return self.shapes.from_torch(literal)
        if isinstance(literal, torch.device):
            return self.device_of(literal)
        if isinstance(literal, int | float | complex | str | None):
            return literal
        raise CannotLower(f"an argument of the type {type(literal).__name__} cannot be stored in a .pt2 file")
