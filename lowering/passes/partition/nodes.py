"""Add the few kinds of node that a rank needs. Their types are plain enough to work out without torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from lowering.analysis.sharding.extents import product
from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Arg, Argument, Node, Value
from lowering.ir.program import Program
from lowering.ir.sizes import Sizes, bind_sizes
from lowering.ir.types import DType, MemoryFormat, TensorType
from lowering.ir.views import inverse


def redirect_users(value: Value, make: Callable[[Value], Value]) -> None:
    """Give a value's users what `make` computes from it."""
    users = list(value.uses)
    new = make(value)
    for user in users:
        user.replace_operand(value, new)


class Shapes:
    """Gives computed sizes their values at the sample inputs, which the file records beside each expression."""

    def __init__(self, program: Program) -> None:
        self._samples = bind_sizes((value.type, None) for value in program.user_inputs)
        self._types: dict[object, TensorType] = {}

    def hinted(self, size: Dim) -> Dim:
        if isinstance(size, Sym) and size.hint is None and size.symbols <= self._samples.keys():
            return Sym(size.text, size.evaluate(self._samples))
        return size

    def like(self, tensor_type: TensorType, shape: Sequence[Dim], order: Sequence[int] | None = None) -> TensorType:
        """A dense type of this shape. `order` lists the dims from the outermost in memory."""
        key = (tensor_type, tuple(shape), order)
        if key not in self._types:
            strides: list[Dim] = [1] * len(shape)
            stride: Dim = 1
            for dim in reversed(order or range(len(shape))):
                strides[dim], stride = self.hinted(stride), product((stride, shape[dim] or 1))
            hinted = tuple(map(self.hinted, shape))
            self._types[key] = replace(tensor_type, shape=hinted, strides=tuple(strides), offset=0)
        return self._types[key]


class Cursor:
    """Adds nodes before one node, with the module path and source line of another."""

    def __init__(self, shapes: Shapes, sizes: Sizes, before: Node, like: Node) -> None:
        self._shapes, self._sizes, self._before, self._like = shapes, sizes, before, like

    def size(self, size: Dim, *near: Value) -> Arg:
        return self._sizes.value(self._shapes.hinted(size), self._before, near)

    def add(self, op: str, arguments: Mapping[str, Arg], tensor_type: TensorType, **keywords: Arg) -> Value:
        assert self._before.graph is not None
        given = [Argument(name, arg) for name, arg in arguments.items()]
        given += [Argument(name, arg, keyword=True) for name, arg in keywords.items()]
        return self._before.graph.add(op, given, tensor_type, before=self._before, like=self._like).result

    def type_like(self, x: Value, shape: Sequence[Dim] | None = None, dtype: DType | None = None) -> TensorType:
        tensor_type = replace(x.tensor, dtype=dtype, requires_grad=False) if dtype else x.tensor
        return self._shapes.like(tensor_type, tensor_type.shape if shape is None else shape)

    def resized(self, x: Value, dim: int, sizes: Sequence[Dim], count: int = 1) -> TensorType:
        """The type of `x` with other sizes in place of `count` of its dims."""
        return self.type_like(x, [*x.tensor.shape[:dim], *sizes, *x.tensor.shape[dim + count :]])

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.tensor.dtype is dtype:
            return x
        return self.add("aten._to_copy.default", {"self": x}, self.type_like(x, dtype=dtype), dtype=dtype)

    def unflatten(self, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
        arguments = {"self": x, "dim": dim, "sizes": tuple(self.size(size, x) for size in sizes)}
        return self.add("aten.unflatten.int", arguments, self.resized(x, dim, sizes))

    def flatten(self, x: Value, dim: int, count: int) -> Value:
        flat = self.resized(x, dim, [product(x.tensor.shape[dim : dim + count])], count)
        return self.add("aten.flatten.using_ints", {"self": x, "start_dim": dim, "end_dim": dim + count - 1}, flat)

    def unsqueeze(self, x: Value, dim: int) -> Value:
        return self.add("aten.unsqueeze.default", {"self": x, "dim": dim}, self.resized(x, dim, [1], 0))

    def squeeze(self, x: Value, dim: int) -> Value:
        return self.add("aten.squeeze.dim", {"self": x, "dim": dim}, self.resized(x, dim, []))

    def narrow(self, x: Value, dim: int, start: int, length: Dim) -> Value:
        """A dynamic length starts at 0."""
        end = start + length if isinstance(length, int) else self.size(length, x)
        arguments = {"self": x, "dim": dim, "start": start, "end": end}
        return self.add("aten.slice.Tensor", arguments, self.resized(x, dim, [length]))

    def cat(self, pieces: Sequence[Value], dim: int) -> Value:
        tensor_type = self.resized(pieces[0], dim, [sum(piece.tensor.sizes[dim] for piece in pieces)])
        return self.add("aten.cat.default", {"tensors": tuple(pieces), "dim": dim}, tensor_type)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.add("aten.permute.default", {"self": x, "dims": tuple(order)}, x.tensor.permuted(order))

    def move(self, x: Value, source: int, destination: int) -> Value:
        order = [dim for dim in range(x.tensor.rank) if dim != source]
        return self.permute(x, [*order[:destination], source, *order[destination:]])

    def contiguous(self, x: Value) -> Value:
        return self.add("aten.contiguous.default", {"self": x}, self.type_like(x))

    def in_order(self, x: Value, order: Sequence[int]) -> Value:
        """A dense copy whose dims lie in memory in this order."""
        x = self.permute(x, order)
        x = self.add("aten.clone.default", {"self": x}, self.type_like(x), memory_format=MemoryFormat.contiguous_format)
        return self.permute(x, inverse(order))

    def arange(self, like: Value, start: Dim, length: Dim) -> Value:
        vector = self.type_like(like, [length], DType.int64)
        numbers = self.add("aten.arange.default", {"end": self.size(length, like)}, vector, device=vector.device)
        if not start:
            return numbers
        return self.add("aten.add.Tensor", {"self": numbers, "other": self.size(start, like)}, vector)

    def index_select(self, x: Value, dim: int, index: Value) -> Value:
        tensor_type = self.resized(x, dim, index.tensor.shape)
        return self.add("aten.index_select.default", {"self": x, "dim": dim, "index": index}, tensor_type)
