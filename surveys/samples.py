"""Our own samples of calls, as expressions. To add one, write it into a table here and run `make targets`.

A letter stands for a tensor. Digits after it give a shape (`w4_3`), a lone underscore none (`x_`), and without either
it has the variant's shape. These are inputs, and those in brackets are weights:

    x y z [w v]  of the variant's dtype        p [q]  likewise, positive       f  float32       u  between 0 and 1
    k [c]  int64, 0 or 1       j  int32, 0 or 1       g  int64, -1 or -2       m n [b]  bool        [e]  int8
    [d]  int8, within 4 bits       [s]  float32, small and positive       [h]  int64, zero
    r [o]  int64, a permutation along the last axis        [l]  float32, and requires a gradient
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.ao.quantization.fx._decomposed
import torchao.quantization.quant_primitives  # noqa: F401  (these two register ops)
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from surveys.batches import Case

# In float32, int64, int32 and bool.
TYPED = """
x + y; x - y; x * y; x / y; x + 2; x - 2; x * 2; x / 2; x * 0.5; x + 0.5; 1 - x; x // y; x % y; x // 2; x % 3
aten.div(x, y, rounding_mode='floor'); aten.div(x, y, rounding_mode='trunc'); x.fmod(y); -x; x.abs(); x.sign(); x ** 2
x == y; x != y; x < y; x <= y; x > y; x >= y; x == 1; x != 1; x < 1; x <= 1; x > 1; x >= 1; x.logical_and(y)
x.logical_or(y); x.logical_xor(y); x.logical_not(); x & y; x | y; x ^ y; ~x; x.bitwise_and(y); x.bitwise_or(y)
x.bitwise_xor(y); x.minimum(y); x.maximum(y); x.clamp(-1, 2); x.clamp(min=0); torch.where(m, x, y); x.masked_fill(m, 1)
x.sum(-1); x.sum(); x.amax(-1, True); x.amin(-1, True); x.amax(1); x.amin(1); x.argmax(-1); x.argmin(1, True); x.any(-1)
x.all(-1); x.any(); x.cumsum(1); x.max(-1); x.prod(-1); x.topk(2); x.sort(); x.float(); x.long(); x.int(); x.bool()
aten._to_copy(x, dtype=torch.float32); aten._to_copy(x, dtype=torch.int64); x.reshape(6, 4); x.view(-1, 4)
x.permute(2, 0, 1); x.transpose(0, 2); x.unsqueeze(1); x2_1_4.squeeze(1); x.clone(); x2_1_4.expand(2, 3, -1)
x.repeat(1, 2, 1); x[:, 1:]; x[1]; x.split([1, 3], -1); x.flip(1); torch.cat([x, y], 1); torch.stack([x, y], 1)
F.pad(x, (1, 2)); aten.constant_pad_nd(x, (1, 0, 0, 2), 1); x.index_select(1, k5); x[k5]; x.gather(2, k)
x.scatter(2, r, y); x.scatter_add(2, k, y); x3_4.index_put((r3,), y3_4); x.tril(); x.triu(1); x3_4 @ y4_5
aten.slice_scatter(x, y2_2_4, 1, 1); aten.select_scatter(x, y2_4, 1, 1); aten.copy(x, y); F.embedding(k2_3, w5_4)
torch.full_like(x, 1); torch.zeros_like(x); x.new_ones(2, 3); x.new_zeros(2, 3); torch.full((2, 3), 1, dtype=T)
torch.zeros(2, 3, dtype=T); torch.arange(5, dtype=T); torch.scalar_tensor(1, dtype=T)
"""
# In float32 and int64.
NUMERIC = """
aten.add.Scalar(x, 2); aten.sub.Scalar(x, 2); aten.mul.Scalar(x, 2); aten.div.Scalar(x, 2); x.add(y, alpha=2)
x.sub(y, alpha=2); aten.div.Scalar_mode(x, 2, rounding_mode='floor'); aten.div(x, 2, rounding_mode='floor'); x.fmod(2)
aten.div(x, 2, rounding_mode='trunc'); x.clamp(y, z); x.clamp(max=y); x.clamp(max=1); x.clamp_min(0); x.clamp_max(1)
x.clamp(-0.5, 0.5); x > 0.5; x == 0.5; x.relu(); x.floor(); x.ceil(); x.round(); x.trunc(); p.sqrt(); p.log()
u.exp() * x; x.sin(); p.reciprocal(); p ** k; 2 ** p; p ** 0.5; x.square(); torch.min(x, y); torch.max(x, y); x.max()
x.min(); x.min(1); x.prod(); x.argmax(); x.argsort(); x.sum((0, 2), True); x.cumsum(-1); x.diff(); x.roll(1, 1)
x.isnan(); x.isinf(); torch.where(m, x, 0); torch.where(m, 1, x); torch.where(m, x_, y); x.masked_fill(m, y_)
x2_3_4.bmm(y2_4_5); x3_4.mm(y4_5); x + w; x * y4; x - y_; x / w_; x2_1_4 >= y3_1; x.flatten(1); x.unflatten(2, (2, 2))
x.unbind(1); x.chunk(2, -1); x.split(2, -1); x.narrow(1, 1, 2); x[..., ::2]; x[:, -2:]; x[:, -1]; aten.alias(x)
x.detach(); x.type_as(f); x.to(f); x2_1_4.expand_as(y); x.repeat_interleave(2, 1); x[g5, g5]; x[:, k5]
x.scatter(2, r2_3_2, 1); x.diagonal(0, 1, 2); torch.ones_like(x); torch.empty_like(x); x.new_full((2, 3), 2)
x.new_empty(2, 3); torch.ones(2, 3, dtype=T); aten.fill(x, 2); torch.empty(2, 3, dtype=T); torch.arange(1, 5, dtype=T)
torch.arange(7, 1, -2, dtype=T); torch.eye(3, dtype=T)
"""
# In float32.
PLAIN = """
u.acos(); aten.acosh(p * 9); u.asin(); x.asinh(); x.atan(); u.atanh(); x.atan2(y); x.cos(); x.cosh(); x.sinh(); u.tan()
x.tanh(); x.erf(); x.exp(); x.expm1(); x.exp2(); p.log10(); p.log1p(); p.log2(); p.rsqrt(); x.sigmoid(); p ** y; x ** 3
p ** -1; x.isfinite(); F.gelu(x); F.gelu(x, approximate='tanh'); F.silu(x); F.elu(x); F.leaky_relu(x); F.hardtanh(x)
F.softplus(x); F.hardswish(x); F.hardsigmoid(x); F.relu6(x); F.mish(x); F.glu(x); F.prelu(x, w3); F.logsigmoid(x)
x.nan_to_num(); x.lerp(y, 0.3); x.addcmul(y, z); x.softmax(-1); x.softmax(1); x.log_softmax(-1)
aten._softmax(x, 1, False); aten._log_softmax(x, -1, False); aten._safe_softmax(x, -1); x.softmax(-1, dtype=T)
x.logsumexp(-1); x.mean(); x.mean(-1); x.mean((1, 2), True); x.mean(-1, True); x2_3_4_4.mean((2, 3), True)
x2_3_4_4.mean((-1, -2)); x.var(1); x.var(-1, correction=0, keepdim=True); aten.var.dim(x, [1]); x.std(1)
torch.var_mean(x, 1); x.amax(); x.amin(); x.amax((1, 2)); x.amax((0, 2), True); x.amin((0, 2), True); x.amax(-1)
x.max(1, True); x.min(1, True); x.argmin(); x.argmax(1, True); aten.sum.dim_IntList(x, None)
aten.sum.dim_IntList(x, []); aten.mean.dim(x, None); aten.any.dims(m, [0, 1]); m.all(); aten.all.dims(m, [0, 1])
m.any(1, True); m.sum(-1, dtype=T); m.cumsum(-1, dtype=torch.int32); x.cumprod(1); x.cumsum(0); x5.cumsum(0)
1.0 - k; 1.0 - m.float(); aten.slice_scatter(w, y2_2_4, 1, 1); aten.slice_scatter(x, y2_2_4, 1, 0, 2)
aten.slice_scatter(aten.slice_scatter(x, y2_3_2, 2, 0, 2), z2_3_2, 2, 2, 2**63 - 1); aten.select_scatter(w, y2_4, 1, 1)
aten.slice_scatter(x.new_empty(2, 3, 4), y, 2, 0, 4) + 0; aten.slice_scatter(x, y2_3_2.expand(2, 3, 2), 2, 2, 2**63 - 1)
attend(*x1_4_3_2_8.permute(2, 0, 3, 1, 4), l1_2_4_4 * 2).view(1, 2, 2, 2, 8).permute(0, 2, 3, 1, 4).reshape(1, 2, 2, 16)
F.group_norm(x2_4_2_3_3, 2, w4, v4); torch.einsum('...qhd,...khd->...hqk', x2_2_3_2_4, y2_2_5_2_4)
F.layer_norm(x2_2_2_3_4, (4,), w4, v4); F.instance_norm(x2_3_2_4_4); F.embedding(k2_2_2_3, w5_4); x2_2_2_3_4[:, k5]
x2_2_2_3_4.repeat_interleave(2, 2); x2_2_2_3_4.roll(1, 2); x2_2_2_3_4.unbind(2); F.pixel_shuffle(x2_2_4_3_3, 2)
x.unfold(-2, 2, 1); x.unfold(-1, 2, 2); x.narrow(-2, 1, 2); x.unflatten(-1, (2, 2)); x.diagonal(0, -2, -1)
x.max(1)[0]; x2_3_4_5.max(-1, True)[0]; x2_3_4_5.amax(-1, True); x2_3_4_5.amax(1); x2_3_4_5.amax(2, True); x.min(1)[0]
attend(x2_4_8_8, *(t.expand(2, 1, 4, 8, 8).reshape(2, 4, 8, 8) for t in (y2_1_1_8_8, z2_1_1_8_8)), m2_1_8_8, scale=0.3)
attend(x2_4_8_8, y2_1_8_8, z2_1_8_8, enable_gqa=True); attend(x2_4_8_8, y2_1_8_8, z2_1_8_8)
((x3_6_4_4_8[0] @ y6_4_8_4 * 0.3).softmax(-1) @ z6_4_4_8).transpose(1, 2); x.split([3], 1); x.split(3, 1); x1_3.unbind()
((x3_6_4_4_8[0] @ y6_4_8_4 * 0.3).softmax(-1) @ z6_4_4_8).permute(0, 2, 1, 3); attend(x3_6_4_4_8[0], y6_4_4_8, z6_4_4_8)
attend(x3_6_4_4_8[0], y6_4_4_8, z6_4_4_8).transpose(1, 2); (x2_3_4_5 @ y2_3_5_4).softmax(-1); x3_6_4_4_8[0]
(x3_6_4_4_8[0] @ y6_4_8_4 * 0.3).softmax(-1) @ z6_4_4_8; x2_3_4_5.max(1)[0]; x2_2_3_4_5.max(3)[0]
x.cumsum(-2); x.cumsum(-3); x.cumprod(-2); x.softmax(-2); x.flip(-2); x.sort(-2); x.topk(2, -2); x.argmax(-2)
x3_4.sum(-1); x3_4.sum(1, True); x5.sum(0); m3_4.sum(-1); m3_4.sum(0); x3_4.topk(2)
x.topk(2, 1, False); x.topk(2, sorted=False)[0].sum(-1); x.topk(4); x.sort(1, True); x.sort(stable=True); x.norm(dim=-1)
F.normalize(x); x + k; k * x; x - k; x / p.long().abs().clamp(1); x * m; m * x; x + m; k + m; k * m; k + j; j * k; k - j
x > k; x == k; k == j; k < j; x <= k; x >= k; x != k; x.maximum(k); x.minimum(k); x * k_; k * x_; torch.where(m, x, k)
torch.where(m, 1.0, 0.0); torch.where(m, 1, 0); torch.where(b, x, y); torch.where(m3_1, x, y4); torch.cat([x, k])
m.logical_and(x); m & k; m2_1_4 & n3_1; m_ & n; m2_1_4 | n3_1; k & 1; k | 2; k.bitwise_and(1); k.bitwise_or(2)
k.bitwise_xor(1); k << 2; k >> 1; m == True; x.masked_fill(m, -math.inf); x.masked_fill(m4, -3e38)
torch.where(m, x, -math.inf); x == math.inf; x.clamp(max=math.inf); torch.full_like(x, -math.inf)
torch.full((2,), -math.inf); x * -3e9; x.to('cpu'); x.to('cpu', torch.int64); x.to(device='cpu', dtype=T)
aten.to.dtype_layout(k, dtype=T); x.to(T); x.to(T, copy=True); aten._to_copy(x); aten._to_copy(x, dtype=torch.bool)
aten._to_copy(x, dtype=torch.int32); x.mT.contiguous(); x.mT; x3_4.t(); x3_4.T; x.movedim(0, -1); x.permute(-1, 0, 1)
x.transpose(-1, -2); x.unsqueeze(-1); x2_1_4.squeeze(); x1_3_1.squeeze((0, 2)); x.squeeze(1); x.squeeze((0, 1))
x1.squeeze(0); x2_3_4_4.contiguous(memory_format=torch.channels_last); x2_3_4_4.clone(memory_format=torch.channels_last)
x.clone(memory_format=torch.contiguous_format); aten._unsafe_view(x, (6, 4)); x.view_as(y6_4); x.reshape_as(y6_4)
x1.reshape(()); x.expand(2, 2, 3, 4); x_.expand(2, 3); x.broadcast_to(2, 2, 3, 4); x.repeat(2, 1, 1, 2); x.tile(2)
x.flip(0, -1); x.roll((1, -1), (1, 2)); x[:, 1:1]; x[:, :-1]; aten.slice(x, -1, 1, 99); aten.slice(x, 1)
x.select(-1, -2); x.as_strided((2, 2), (4, 1), 1); x.unfold(2, 2, 1); torch.cat([x]); torch.cat([x, w, y], -1)
torch.cat([x, y2_0_4], 1); torch.cat([w0, x], -2); torch.stack([x, y], -1); torch.stack([x_, y_])
aten.lift_fresh_copy(w) + x; x + torch.tensor(2.0); aten.copy(x, y4); aten.copy(x, k); aten.fill(x, y_)
aten.slice_scatter(x, y2_3_2, 2, 0, 4, 2); aten.slice_scatter(x, y2_3_2, -1, -2, 2**63 - 1); aten.slice_scatter(x, y)
aten.select_scatter(x, y2_3, -1, -1); F.pad(x, (1, -1)); F.pad(x, (-1, -1)); aten.constant_pad_nd(x, (-1, 2))
F.pad(x, (1, 1, 0, 0, 1, 0), value=1.5); F.pad(x, (1, 1), value=-math.inf); aten.constant_pad_nd(x, (1, 1), -math.inf)
F.pad(x, (1, 2), 'reflect'); F.pad(x, (1, 2), 'replicate'); F.pad(x, (1, 2), 'circular')
F.pad(x1_2_4_4, (1, 2, 2, 1), 'reflect'); F.pad(x1_2_4_4, (1, 2, 2, 1), 'replicate'); aten.reflection_pad1d(x, (1, 2))
aten.replication_pad1d(x, (1, 2)); aten.reflection_pad2d(x1_2_4_4, (1, 2, 2, 1))
aten.replication_pad2d(x1_2_4_4, (1, 2, 2, 1)); aten.reflection_pad3d(x1_2_3_4_4, (1,) * 6)
aten.replication_pad3d(x1_2_3_4_4, (1,) * 6); x.index_select(-1, c5); x.index_select(0, j5); w.index_select(0, k5)
x.index_select(1, k_); x5.index_select(0, c3); x.gather(-1, c); x.gather(0, k1_2_2); x.gather(1, k2_5_4); w.gather(1, k)
x.gather(1, j); x[g5]; x[:, g5, g5]; x[j5]; x[k2_3]; x[c5]; w[k5]; x[g2_1, g1_3]; x[g5, :, g5]; x[:, :, k2_2]; x[k_]
x[g2_1_1, g1_3_1, g1_1_4]; x.gather(0, k); x.gather(2, k1_2_2); F.embedding(j2_3, w5_4)
F.embedding(k2_3, x5_4); F.embedding(k3, w5_4, 0); F.one_hot(k, 3)
x.scatter(-1, o, y); x.scatter(-1, r2_3_2, y); x.scatter(-1, r1_2_2, y1_2_2); x.scatter_add(0, k, y)
x5.scatter_add(0, k7, y7); x.index_add(1, k3, y); x.scatter_reduce(2, k, y, 'sum'); x.scatter_reduce(2, k, y, 'amax')
x.scatter_reduce(2, k, y, 'amin', include_self=False); x.index_copy(1, r3, y); x.scatter_reduce(2, k, y, 'mean')
x.scatter_reduce(2, k, y, 'prod'); x3_4.index_put((k5,), y5_4, True); x3_4.index_put((r3, o3), y3)
x3_4.index_put((r2,), y_); aten.index_put(x, [None, r3], y); x.index_put((m,), y_); x.index_put((m2_3,), y4)
x3_4.index_put((g1,), y1_4); x5.index_put((o3,), y3); x.masked_scatter(m, y); x @ w4_5; x @ y2_4_5; x2_3_4_5 @ y2_3_5_4
x2_1_4_5 @ y3_5_4; w5_3 @ x; x @ y4; x4 @ y4_5; x4 @ y4; x3_4.mm(w4_5); x.bmm(w2_4_5); x2_2_2_3_4 @ y2_2_2_4_3
x2_2_2_2_3_4 @ y2_2_2_2_4_3; w5.addmm(x3_4, v4_5); z3_5.addmm(x3_4, y4_5, beta=0.5, alpha=2)
w5.addmm(x3_4, v4_5, beta=0.5, alpha=2); x3.outer(y4); z2_3_5.baddbmm(x, y2_4_5); F.linear(x, w5_4, v5)
F.linear(x3_4, w5_4); F.linear(x, y5_4, z5); F.linear(x4, w5_4); F.linear(x, w5_4, z5); x4.dot(y4)
F.linear(x2_2_2_3_4, w5_4, v5); F.linear(x2_2_2_2_3_4, w5_4); torch.einsum('abc,adc->abd', x, y); x3_4.mv(y4)
torch.cdist(x3_4, y5_4); F.pdist(x3_4); F.conv1d(x2_3_8, w4_3_3, v4); F.conv1d(x2_4_8, w4_1_3, None, 2, 2, 1, 4)
F.conv1d(x2_3_8, y4_3_3); F.conv1d(x3_8, w4_3_3); F.conv1d(x2_3_8, w4_3_3, dilation=2); F.conv2d(x2_3_8_8, w4_3_3_3, v4)
F.conv2d(x2_4_8_8, w6_2_3_3, None, 2, 1, 1, 2); F.conv2d(x2_3_8_8, y4_3_3_3, z4); F.conv2d(x3_8_8, w4_3_3_3)
F.conv2d(x2_4_8_8, w4_1_3_1, None, (2, 1), (1, 0), (2, 1), 4); F.conv2d(x2_3_8_8, w4_3_2_2, padding='same')
F.conv1d(x2_3_8, w4_3_3, padding='same'); F.conv3d(x1_2_4_5_5, w3_2_3_3_3, v3, padding=1)
F.conv_transpose1d(x2_3_8, w3_4_3, v4, 2); F.conv_transpose1d(x2_4_8, w4_1_3, None, 2, 1, 1, 4)
F.conv_transpose2d(x2_3_4_4, w3_4_3_3, v4, 2); F.conv_transpose2d(x2_3_4_4, w3_4_3_3, None, 2, 1, 1)
F.conv_transpose2d(x2_4_4_4, w4_3_3_3, groups=2); F.conv_transpose2d(x2_3_4_4, y3_4_3_3)
F.conv_transpose2d(x2_3_4_4, w3_4_3_3, dilation=2); F.conv_transpose3d(x1_2_3_3_3, w2_3_2_2_2, None, 2)
aten.convolution(x2_3_8_8, w4_3_3_3, v4, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
aten.convolution(x2_3_8, w4_3_3, None, [2], [0], [1], False, [0], 1)
aten.convolution(x2_4_8_8, y4_2_3_3, None, [2, 1], [0, 1], [1, 2], False, [0, 0], 2)
aten.convolution(x2_3_4_4, w3_4_3_3, v4, [2, 2], [1, 1], [1, 1], True, [1, 1], 1)
aten.convolution(x2_3_4_4, w3_4_3_3, v4, [2, 2], [0, 0], [1, 1], True, [0, 0], 1)
aten.convolution(x1_2_4_5_5, w3_2_3_3_3, v3, [1] * 3, [0] * 3, [1] * 3, False, [0] * 3, 1); F.max_pool1d(x2_3_8, 2)
aten.convolution(x2_3_8_8, y4_3_3_3, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
aten.convolution(x2_4_8_8, w4_2_3_3, None, [2, 1], [0, 1], [1, 2], False, [0, 0], 2); F.conv2d(x2_3_8_8, w4_3_3_3, z4)
torch.cat([x5, y3]); F.conv_transpose1d(x2_3_8, y3_4_3); F.conv3d(x1_2_4_5_5, y3_2_3_3_3); F.max_pool1d(x2_3_8, 3, 2, 1)
F.conv_transpose1d(x2_4_8, w4_1_3, groups=4); F.conv_transpose1d(x2_3_8, w3_4_3, None, 2, 1, 1)
F.conv_transpose1d(x2_3_8, w3_4_4, None, 2, 1); F.conv_transpose2d(x2_3_4_4, w3_4_4_4, None, 2, 1)
F.max_pool2d(x2_3_8_8, 2); F.max_pool2d(x2_3_8_8, 3, 2, 1); F.max_pool2d(x2_3_8_8, 3, 2, ceil_mode=True)
F.max_pool2d(x3_8_8, 2, 2); F.max_pool2d(x2_3_8_8, 2, 1, 0, 2); F.max_pool2d(x2_3_8_8, 2, 2, return_indices=True)
F.max_pool3d(x1_2_4_4_4, 2); F.max_pool3d(x1_2_4_4_4, 2, return_indices=True); F.avg_pool1d(x2_3_8, 2)
F.avg_pool2d(x2_3_8_8, 2); F.avg_pool2d(x2_3_8_8, 3, 2, 1); F.avg_pool2d(x2_3_8_8, 3, 1, 1, count_include_pad=False)
F.avg_pool3d(x1_2_4_4_4, 2); F.avg_pool2d(x2_3_8_8, 3, 2, ceil_mode=True); F.avg_pool2d(x2_3_8_8, 2, divisor_override=3)
F.adaptive_avg_pool1d(x2_3_8, 1); F.adaptive_avg_pool1d(x2_3_8, 3); F.adaptive_avg_pool2d(x2_3_8_8, 1)
F.adaptive_avg_pool2d(x2_3_8_8, 4); F.adaptive_avg_pool2d(x2_3_8_8, 3); aten._adaptive_avg_pool2d(x2_3_8_8, (4, 2))
aten._adaptive_avg_pool2d(x2_3_8_8, (3, 5)); aten._adaptive_avg_pool3d(x1_2_4_4_4, (2, 2, 2))
aten._adaptive_avg_pool3d(x1_2_4_4_4, (3, 3, 3)); F.adaptive_max_pool2d(x2_3_8_8, 4); F.adaptive_max_pool2d(x2_3_8_8, 3)
F.pixel_shuffle(x1_8_3_3, 2); F.pixel_unshuffle(x1_2_4_4, 2); F.unfold(x1_2_4_4, 2); F.fold(x1_8_9, 4, 2)
F.interpolate(x2_3_4_4, scale_factor=2); F.interpolate(x2_3_4_4, (7, 5)); F.interpolate(x2_3_8_8, (3, 5))
F.interpolate(x, scale_factor=2); F.interpolate(x2_3_4_4, scale_factor=2, mode='bilinear')
F.interpolate(x2_3_4_4, (7, 3), mode='bilinear'); F.interpolate(x2_3_5_5, scale_factor=1.5, mode='bilinear')
F.interpolate(x2_3_4_4, (7, 5), mode='bilinear', align_corners=True); F.interpolate(x2_3_4_4, (7, 5), mode='bicubic')
F.interpolate(x, 7, mode='linear'); F.interpolate(x2_3_8_8, (3, 5), mode='bilinear', antialias=True)
F.interpolate(x2_3_8_8, (3, 5), mode='bicubic', antialias=True); F.interpolate(x2_3_5_5, scale_factor=1.5)
F.interpolate(x1_2_3_3_3, scale_factor=2, mode='trilinear'); F.interpolate(x1_2_3_3_3, scale_factor=2)
F.interpolate(x2_3_4_4, (7, 5), mode='nearest-exact'); F.grid_sample(x2_3_4_4, y2_3_3_2, align_corners=False)
F.grid_sample(x2_3_4_4, y2_3_3_2, 'nearest', 'border', True); aten.grid_sampler_2d(x2_3_4_4, y2_3_3_2, 0, 0, False)
F.layer_norm(x, (4,), w4, v4); F.layer_norm(x, (4,)); F.layer_norm(x, (3, 4), w3_4); F.layer_norm(x, (4,), y4, z4)
aten.native_layer_norm(x, (4,), w4, v4, 1e-5); F.group_norm(x2_4_3_3, 2, w4, v4); F.group_norm(x2_4_3, 2)
aten.native_group_norm(x2_4_3, w4, v4, 2, 4, 3, 2, 1e-5); F.rms_norm(x, (4,), w4, 1e-6); F.instance_norm(x2_3_4_4)
F.batch_norm(x2_3_4_4, w3, q3, v3, w3); F.batch_norm(x, w3, q3); F.batch_norm(x4_3, w3, q3, v3, w3)
F.batch_norm(x2_3_2_4_4, w3, q3, v3, w3); F.batch_norm(x, None, None, training=True)
aten._native_batch_norm_legit_no_training(x2_3_4_4, v3, w3, w3, q3, 0.1, 1e-5)[0]
aten._native_batch_norm_legit.no_stats(x, w3, v3, True, 0.1, 1e-5)[0]; attend(x2_2_3_4, y2_2_5_4, z2_2_5_4)
attend(x2_2_3_4, y2_2_3_4, z2_2_3_4, is_causal=True); attend(x2_2_3_4, y2_2_9_4, z2_2_9_4, m2_1_3_9)
attend(x, y, z, scale=0.3); attend(x2_2_3_4, y2_2_5_4, z2_2_5_4, f2_1_3_5)
attend(x2_4_3_4, y2_2_5_4, z2_2_5_4, enable_gqa=True); attend(x2_2_2_3_4, y2_2_2_3_4, z2_2_2_3_4)
attend(*(t.transpose(1, 2) for t in (x2_3_2_4, y2_3_2_4, z2_3_2_4))).transpose(1, 2).view(2, 3, 8)
attend(*(t.transpose(1, 2) for t in (x2_3_2_4, y2_3_2_4, z2_3_2_4)), f2_2_3_3).permute(0, 2, 1, 3).view(2, 3, 8)
aten._unsafe_view(attend(*[x2_3_2_4.transpose(1, 2)] * 3, f2_2_3_3).transpose(1, 2), (2, 3, 8))
F.conv2d(x2_4_4_3.permute(0, 3, 1, 2), w5_3_1_1).relu().permute(0, 2, 3, 1).view(2, 80); F.dropout(x, 0.1, False)
F.dropout(x); aten.native_dropout(x, 0.1, False)[0]; torch.rand(2, 3) + x_; torch.randn(2, 3) + x_; torch.rand_like(x)
torch.randn_like(x); torch.randint(0, 9, (2, 9)) + k_; torch.randperm(9) + k_; torch.empty_strided((2, 3), (3, 1))
torch.linspace(0, 1, 5); torch.arange(0, 1, 0.3); torch.arange(5); torch.zeros(()); torch.full((), 2.5)
torch.full((2, 3), 2); torch.full_like(x, 2, dtype=torch.int64); torch.ones_like(x, dtype=torch.bool)
k.new_ones((), dtype=torch.bool); (aten._assert_tensor_metadata(x, dtype=T), -x)
(aten._assert_async.msg(b_ | True, 'no'), -x); (aten._assert_async.msg(p_ > 0, 'no'), -x); without_grad(x)
without_autocast(x); torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
while_loop(lambda a, t: a < 3, lambda a, t: (a + 1, t * 2), (k_, x)); map_rows(lambda t: t * 2, x)
scan(lambda a, t: (a + t, a * t), y3_4, x); e5_4.float() * x4; F.linear(x, e5_4.float() * q5_1)
F.conv2d(x2_3_8_8, e4_3_3_3.float() * 0.01); F.embedding(k3, e5_4).float(); Q.quantize_per_tensor(x, *INT8)
Q.dequantize_per_tensor(e, *INT8) + x; qdq(x); qdq(qdq(x) + qdq(y)); qdq(qdq(x).sin())
F.conv2d(x2_3_8_8, Q.dequantize_per_tensor(e4_3_3_3, *INT8)); F.linear(x, Q.dequantize_per_tensor(e5_4, *INT8))
qdq(F.conv2d(qdq(x2_3_8_8), Q.dequantize_per_tensor(e4_3_1_1, 0.002, 0, -127, 127, torch.int8)))
qdq(F.linear(qdq(x), Q.dequantize_per_tensor(e5_4, 0.002, 0, -127, 127, torch.int8)))
F.linear(x, Q.dequantize_per_channel(e5_4, q5, None, 0, -127, 127, torch.int8))
F.conv2d(x2_3_8_8, Q.dequantize_per_channel(e4_3_3_3, q4, None, 0, -127, 127, torch.int8))
qdq(F.linear(qdq(x), Q.dequantize_per_channel(e5_4, s5, h5, 0, -127, 127, torch.int8)))
F.linear(x, Q.dequantize_per_channel(e5_4, s5, h5, 0, -127, 127, torch.int8))
F.conv2d(x2_3_8_8, Q.dequantize_per_channel(e4_3_3_3, s4, h4, 0, -127, 127, torch.int8))
qdq(F.conv2d(qdq(x2_3_8_8), Q.dequantize_per_channel(e4_3_1_1, s4, h4, 0, -127, 127, torch.int8)))
Q.dequantize_per_channel(e, s2, h2, 0, -127, 127, torch.int8) + x
Q.quantize_per_channel(x, q3, h3, 1, -128, 127, torch.int8)
Q.dequantize_per_tensor.tensor(Q.quantize_per_tensor.tensor(x, q_, h_, *INT8[2:]), q_, h_, *INT8[2:])
F.linear(x2_32, Q.dequantize_per_channel_group(e4_32, q4_4, None, -128, 127, torch.int8, 8, T))
F.linear(x2_32, torch.ops.torchao.dequantize_affine(e4_32, [1, 8], q4_4, None, torch.int8, -128, 127))
F.linear(token_qdq(x2_64), Q.dequantize_per_channel(e4_64, s4, h4, 0, -128, 127, torch.int8))
F.linear(token_qdq(x2_64), Q.dequantize_per_channel_group(d4_64, s4_2, h4_2, -8, 7, torch.int8, 32, T))
Q.dequantize_per_channel_group(d4_64, s4_2, h4_2, -8, 7, torch.int8, 32, T) + x64; token_qdq(x); tensor_qdq(x)
F.linear(tensor_qdq(x2_64), Q.dequantize_per_channel(e4_64, s4, h4, 0, -127, 127, torch.int8)); affine_qdq(x2_64)
F.linear(affine_qdq(x2_64), torch.ops.torchao.dequantize_affine(d4_64, [1, 32], s4_2, h4_2, torch.int8, -8, 7))
torch.ops.torchao.dequantize_affine(d4_64, [1, 32], s4_2, h4_2, torch.int8, -8, 7) + x64
Q.dequantize_per_channel(e5_4, s5, h5, 0, -127, 127, torch.int8) + x4
torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127)
torch.fake_quantize_per_channel_affine(x, q3, j3, 1, -128, 127)
torch.fake_quantize_per_tensor_affine(x, q1, j1, 0, 255)
"""
# In float32, on 0, 5, 6 and 7 axes, and with no elements.
SHAPED = """
x + y; x * y4; x - y; x / y; x * 2; x > y; x == 1; torch.where(m, x, y); m.logical_and(n); m.logical_not(); x.exp()
x.maximum(y); x.clamp(0, 1); k.float(); x.reshape(-1); x.view(-1); x.flatten().reshape(x.shape)
x.permute(*reversed(range(x.ndim))); x.transpose(0, -1); x.unsqueeze(0); x.clone(); x.expand(2, *x.shape); x[..., 1:]
x[..., 1]; torch.cat([x, y], -1); F.pad(x, (1, 1)); x.sum(-1); x.mean(-1, True); x.amax(-1, True); x.softmax(-1)
x.cumsum(-1); x.index_select(-1, k5); x.gather(-1, k); x.flip(-1); x.split(2, -1); x.repeat(*[2] * x.ndim)
torch.zeros_like(x)
"""
# In the dtypes that programs seldom compute in.
RAREST = (
    "x + y; x * y; x.reshape(6, 4); x.permute(2, 0, 1); torch.cat([x, y]); p.to(torch.float32).to(T); w.float() * f"
)
RARE = "x > y; torch.where(m, x, y); x.float(); x[:, 1:]; x.sum(-1); x.index_select(1, k5)"
RARE_FLOATS = "F.linear(x, w5_4); x @ y2_4_5; x.softmax(-1); x.cos(); x / y; x.mean(-1); F.conv2d(x2_3_8_8, w4_3_3_3)"
# In float32, where the first axis of each input with several is dynamic.
DYNAMIC = """
x + y; x * 2; x > y; torch.where(m, x, y); k.float(); x.reshape(-1, 4); x.reshape(len_(x), 12); x.view(len_(x), -1)
x.flatten(0, 1); x.permute(2, 0, 1); x.unsqueeze(1); x2_1_4.squeeze(1); x2_1_4.expand(-1, 3, -1)
w1_4.expand(len_(x), 4); x[1:]; x[:, 1:]; x[-1]; w9_4[: len_(x)]; x.split(2, -1); x.repeat(2, 1, 1); torch.cat([x, y])
torch.stack([x, y]); F.pad(x, (1, 1)); F.pad(x, (0, 0, 0, 0, 1, 1)); F.pad(w4, (0, len_(x)))
F.pad(x, (1, 2), 'reflect'); x.flip(0); x.roll(1, 0); x.sum(0); x.mean(0); x.amax(0, True); x.cumsum(0); x.softmax(-1)
x.tril(); x.index_select(0, c5); x.gather(2, k); x[k5]; F.embedding(k2_3, w5_4); x.scatter(2, r, y)
aten.slice_scatter(x, y2_2_4, 1, 1); aten.select_scatter(x, y2_4, 1, 1); aten.copy(x, y); aten.copy(x, w4)
aten.index_put(x, [None, o3], y); x.unfold(2, 2, 1); torch.arange(len_(x)); torch.arange(1, len_(x))
torch.arange(0, len_(x), 2); torch.zeros(len_(x), 3); torch.ones(len_(x)); torch.full((len_(x), 3), 2.0)
x.new_zeros(len_(x), 3); x.new_ones(len_(x)); torch.zeros_like(x); torch.full_like(x, 2); torch.scalar_tensor(len_(x))
x * len_(x); x / len_(x); k < len_(x); x @ w4_5; x @ y2_4_5; F.linear(x, w5_4, v5); F.conv1d(x2_3_8, w4_3_3)
F.conv2d(x2_3_8_8, w4_3_3_3); F.conv_transpose1d(x2_3_8, w3_4_3, v4, 2); F.max_pool2d(x2_3_8_8, 2, 2)
F.conv1d(x9_2_3.permute(1, 2, 0), w4_3_3); F.layer_norm(x, (4,), w4, v4); F.group_norm(x2_4_3_3, 2, w4, v4)
F.interpolate(x2_3_4_4, scale_factor=2); attend(x2_2_3_4, y2_2_5_4, z2_2_5_4); ones(len_(x) + 1); ones(len_(x) - 1)
ones(len_(x) * 2); ones(len_(x) // 2); ones(len_(x) + 2); ones(len_(x) % 3 + 2)
ones(-len_(x) + 70); ones(len_(x) ** 2); ones(x.numel())
ones(aten.sym_numel(x)); ones(torch.sym_max(len_(x), 4)); ones(torch.sym_min(len_(x), 4)); ones(math.ceil(len_(x) / 2))
ones(math.floor(len_(x) * 1.5)); ones(math.trunc(len_(x) * 1.5)); x * torch.sym_float(len_(x))
x * torch.sym_sqrt(len_(x)); ones(torch.sym_ite(len_(x) > 3, len_(x), len_(x) + 1))
(aten._assert_scalar(len_(x) % 2 < 2, 'no'), -x); (aten._assert_scalar(len_(x) >= 2, 'no'), -x)
(aten._assert_scalar(len_(x) <= 64, 'no'), -x); (aten._assert_scalar(len_(x) > 1, 'no'), -x)
(aten._assert_scalar(len_(x) != 99, 'no'), -x); (aten._assert_scalar(len_(x) == len_(y), 'no'), x + y)
(aten.sym_constrain_range_for_size(len_(x)), -x)
"""
DATA_DEPENDENT = "m.nonzero(); x[m]; x.masked_select(m); x[m2_3].sum(0)"
ITEMS = "x * k_.item(); x * aten._local_scalar_dense(k_)"

_SHAPES = ((), (2, 3, 2, 2, 4), (2, 3, 2, 2, 2, 4), (2, 3, 2, 2, 2, 2, 4), (2, 0, 4))
_VARIABLE = re.compile(r"([xyzwvpqfukcjgmnbedroshl])([\d_]*)")
_WEIGHTS = "wvqcbedoshl"
_UNDEFINED = re.compile(r"empty|rand|dropout\(x\)")


def _qdq(x: torch.Tensor) -> Any:
    ops, params = _NAMES["Q"], _NAMES["INT8"]
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *params), *params)


def _token_qdq(x: torch.Tensor) -> Any:
    ops = _NAMES["Q"]
    params = *ops.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8
    return ops.dequantize_per_token(ops.quantize_per_token(x, *params), *params, x.dtype)


def _tensor_qdq(x: torch.Tensor) -> Any:
    ops = _NAMES["Q"]
    params = *ops.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8), -128, 127, torch.int8
    return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *params), *params)


def _affine_qdq(x: torch.Tensor) -> Any:
    ops, block, codes = torch.ops.torchao, [1, x.shape[-1]], (torch.int8, -128, 127)
    params = block, *ops.choose_qparams_affine(x, "ASYMMETRIC", block, *codes, 2**-23, x.dtype, torch.int8), *codes
    return ops.dequantize_affine(ops.quantize_affine(x, *params), *params)


def _without_grad(x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        x = x.sin()
    return -x


def _without_autocast(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        return x.sin()


_NAMES: dict[str, Any] = dict(
    torch=torch, math=math, F=torch.nn.functional, aten=torch.ops.aten, Q=torch.ops.quantized_decomposed,
    INT8=(0.05, 0, -128, 127, torch.int8), attend=torch.nn.functional.scaled_dot_product_attention, qdq=_qdq,
    while_loop=while_loop, map_rows=map_rows, scan=scan, without_grad=_without_grad, without_autocast=_without_autocast,
    len_=lambda x: x.shape[0], ones=torch.ones, token_qdq=_token_qdq, tensor_qdq=_tensor_qdq, affine_qdq=_affine_qdq,
)  # fmt: skip


class Sample(NamedTuple):
    text: str
    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = (2, 3, 4)
    is_dynamic: bool = False

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.text} in {dtype}{list(self.shape)}{', dynamic' if self.is_dynamic else ''}"

    def case(self) -> Case:
        """It raises what eager PyTorch does, as for `~x` in float32."""
        names = sorted({node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)})
        variables = [name for name in names if _VARIABLE.fullmatch(name)]
        inputs = [name for name in variables if name[0] not in _WEIGHTS]
        weights = {name: self._draw(name) for name in variables if name not in inputs}
        example = tuple(self._draw(name, longer=3) for name in inputs) if self.is_dynamic else None
        tolerance = None if _UNDEFINED.search(self.text) else 2e-2 if self.dtype.itemsize == 2 else 2e-3
        tolerance = 0.1 if "qdq(" in self.text else tolerance  # integer kernels may round a step the other way
        module = _Expression(self, inputs, weights)
        return Case.of(str(self), module, [self._draw(name) for name in inputs], example=example, tolerance=tolerance)

    def _draw(self, name: str, longer: int = 0) -> torch.Tensor:
        letter, sizes = name[0], name[1:]
        shape = [int(size) for size in sizes.split("_") if size] if sizes else list(self.shape)
        if len(shape) > 1:
            shape[0] += longer
        unit = torch.rand(shape, generator=torch.Generator().manual_seed(ord(letter)))
        ranks = unit.flatten().argsort().reshape(shape) - unit.numel() // 2  # no ties, whose order is not defined
        signed = ranks + (ranks >= 0)  # no zero to divide by
        if self.dtype.is_floating_point:
            values, positive = (unit * 4 - 2).to(self.dtype), (unit + 0.2).to(self.dtype)
        else:
            values, positive = (unit > 0.5 if self.dtype == torch.bool else signed).to(self.dtype), signed.abs() % 5 + 1
        by_letters = {
            "xyzwv": values, "pq": positive.to(self.dtype), "fl": unit * 4 - 2, "u": unit * 0.8 + 0.1,
            "kc": (unit > 0.5).long(), "j": (unit > 0.5).int(), "g": -1 - (unit > 0.5).long(), "mnb": unit > 0.5,
            "e": (unit * 250 - 125).to(torch.int8), "ro": unit.argsort(), "s": unit / 500 + 0.001,
            "h": (unit * 0).long(), "d": (unit * 15 - 8).round().to(torch.int8),
        }  # fmt: skip
        return next(tensor for letters, tensor in by_letters.items() if letter in letters)


class _Expression(torch.nn.Module):
    def __init__(self, sample: Sample, inputs: list[str], weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.sample, self.inputs = sample, inputs
        for name, weight in weights.items():
            if weight.is_floating_point():
                self.register_parameter(name, torch.nn.Parameter(weight, requires_grad=name[0] == "l"))
            else:
                self.register_buffer(name, weight)

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.inputs, tensors, strict=True))
        weights = {name: getattr(self, name) for name in (*self._parameters, *self._buffers)}
        return eval(self.sample.text, {**_NAMES, **given, **weights, "T": self.sample.dtype})


def _split(*tables: str) -> list[str]:
    return [text.strip() for table in tables for text in re.split("[;\n]", table) if text.strip()]


def data_dependent() -> list[Sample]:
    return [Sample(text) for text in _split(DATA_DEPENDENT)]


def samples() -> Iterator[Sample]:
    """The plainest come first."""
    yield from map(Sample, _split(TYPED, NUMERIC, PLAIN, DATA_DEPENDENT, ITEMS))
    yield from (Sample(text, torch.int64) for text in _split(TYPED, NUMERIC))
    yield from (Sample(text, dtype) for dtype in (torch.bool, torch.int32) for text in _split(TYPED))
    yield from (Sample(text, shape=shape) for shape in _SHAPES for text in _split(SHAPED))
    yield from (Sample(text, is_dynamic=True) for text in _split(DYNAMIC))
    for dtype in (torch.float16, torch.float64):
        yield from (Sample(text, dtype) for text in _split(RAREST, RARE, RARE_FLOATS))
    yield from (Sample(text, dtype) for dtype in (torch.int8, torch.uint8) for text in _split(RAREST, RARE))
    yield from (Sample(text, dtype) for dtype in (torch.bfloat16, torch.int16) for text in _split(RAREST))
