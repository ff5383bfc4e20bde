"""Products with a quantised weight that PyTorch has to take part in, and the operators that it sees."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.api import composing
from anymul.api.affine import affine, layer
from anymul.arrays import torch_private
from anymul.arrays.quantized import Quantized, storage
from anymul.arrays.torch import LIBRARY, PLAIN_TYPES, autocast_type, is_exotic, native, parse
from anymul.core import dtypes
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import quantized
from anymul.numerics.quantized.rows import Header
from anymul.torch import operators
from anymul.torch.front_end import OPERATIONS

_ORDINARY_TYPES = (*PLAIN_TYPES, *torch_private.TRACING_TYPES)


@torch.library.custom_op("anymul::dequantize", mutates_args=())
def dequantize(data: Tensor, header: str) -> Tensor:
    """Return the values of a quantised weight's rows."""
    return Quantized(Header.loads(header), data).dequantize()


@dequantize.register_fake
def _(data: Tensor, header: str) -> Tensor:
    _, encoding, k = Header.loads(header)
    return data.new_empty((*data.shape[:-1], k), dtype=native(encoding.decoded))


@torch.library.custom_op("anymul::quantized_linear", mutates_args=())
def linear(x: Tensor, data: Tensor, header: str, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Return `x @ weight.T + bias` for a weight that is a matrix. The result has the dtype of `x`."""
    weight = Quantized(Header.loads(header), data, None, True)
    with torch.no_grad(), torch_private.without_autocast():
        return api.matmul(x, weight, dtype=dtype, epilogue=layer(bias, None)).contiguous()


@linear.register_fake
def _(x: Tensor, data: Tensor, header: str, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    if not x.ndim or x.shape[-1] != (k := Header.loads(header).k):
        shape = k, data.shape[0]
        raise ValueError(f"matmul: mismatch in the core dimension of {tuple(x.shape)} @ {shape}")
    operators.check_not_meta(x, data, bias)
    return x.new_empty((*x.shape[:-1], data.shape[0]))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, ctx.header, bias, ctx.dtype = inputs
    ctx.bias_shape = None if bias is None else bias.shape
    ctx.save_for_backward(data)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Decode the weight again, so that between the passes only its codes are kept."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        weight = dequantize(ctx.saved_tensors[0], ctx.header)
        dtype = ctx.dtype or torch.promote_types(grad.dtype, weight.dtype)
        grad_x = api.matmul(grad, weight, dtype=dtype).to(grad.dtype)
    if ctx.needs_input_grad[3]:
        grad_bias = grad.sum_to_size(ctx.bias_shape)
    return grad_x, None, None, grad_bias, None


linear.register_autograd(_backward, setup_context=_keep)


def values(weight: Quantized) -> Tensor:
    """Return `weight.dequantize()` by way of the operator."""
    weights = dequantize(weight.data, weight.header.dumps())
    if weight.order is not None:
        weights = storage.of(weights).take(weights, weight.order.argsort())
    return weights.mT if weight.is_transposed else weights


def matmul(options: Options, x: Tensor, weight: Quantized, out: Any, epilogue: Epilogue | None) -> Tensor:
    """Compute `anymul.matmul(x, weight)` for a transposed weight, in steps that PyTorch can follow."""
    if out is None and options.dtype is None and (lowered := autocast_type(x)):
        with torch_private.without_autocast():
            return api.matmul(
                x.to(lowered), weight, epilogue=epilogue, **options._replace(dtype=lowered).keywords()
            )
    given = x, *(epilogue.arrays if epilogue else ())
    dtype = options.dtype and native(dtypes.parse(options.dtype))
    is_usual = out is None and weight.ndim == 2 and options._replace(dtype=None) == Options()
    is_plain = all(type(tensor) in _ORDINARY_TYPES and not is_exotic(tensor) for tensor in given)
    is_transformed = torch_private.transforms_active() or torch_private.in_dual_level()
    is_float = x.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    if is_transformed or not (is_usual and is_plain and is_float and dtype in (None, x.dtype)):
        return quantized.with_a_copy(values, options, x, weight, out, epilogue)

    inputs = [parse(tensor.dtype) for tensor in (x, x, *given[1:])]
    decoded = weight.header.encoding.decoded
    product, program, result = quantized.types(decoded, LIBRARY, inputs, None, epilogue, options)
    x, weight = quantized.in_stored_order(x, weight)
    rows = weight.data, weight.header.dumps()
    if not (epilogue and program):
        return linear(x, *rows, None, dtype)
    if _adds_a_bias(epilogue, weight) and native(result) is x.dtype:
        return linear(x, *rows, given[1], dtype)
    if not product.holds(decoded):  # `dtype=` rounds the weights, and the wider sums below would not
        if decoded is not dtypes.float32:
            return quantized.with_a_copy(values, options, x, weight, out, epilogue)
        rows = weight.data, weight.with_dtype(product.name).header.dumps()
    wide = native(product.accumulator)  # an epilogue sees the sums before they are rounded
    return composing.unfused(
        OPERATIONS, epilogue, linear(x.to(wide), *rows, None, wide), program.dtype, result
    )


def _adds_a_bias(epilogue: Epilogue, weight: Quantized) -> bool:
    is_shift = epilogue.function is affine and not epilogue.activation and len(epilogue.arguments) == 1
    return is_shift and [x.shape for x in epilogue.arrays] == [weight.shape[1:]]
