"""`quantize`, and the layer that it puts in the place of a model's linear ones."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from anymul import api
from anymul.api.affine import layer as bias_epilogue
from anymul.arrays.quantized import Quantized
from anymul.arrays.torch import autocast_type, native, parse
from anymul.numerics.quantized import rounding
from anymul.numerics.quantized.rows import Header
from anymul.torch import quantized

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")  # PyTorch 2.11 cannot compile `is_autocast_available`
_PARTS = ("header", "data", "order")


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a frozen `Quantized` weight, whose values are rounded to the dtype of the input.

    Its `state_dict` has the weight's `state()` as `weight_header`, `weight_data` and perhaps `weight_order`.
    """

    weight_data: Tensor
    weight_order: Tensor | None
    _like: Tensor

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
        if weight.ndim != 2 or weight.is_transposed:
            raise ValueError(f"the weight must be a matrix as quantize() gives it, not {weight}")
        self.out_features, self.in_features = weight.shape
        if not isinstance(weight.data, Tensor):
            weight = weight.to(torch.empty(0) if bias is None else bias)
        self._header = weight.header.dumps()  # as text, which `torch.compile` takes for a constant
        self.register_buffer("weight_data", weight.data)
        self.register_buffer("weight_order", weight.order)
        # It follows `model.to(dtype)`, as a plain weight would.
        like = weight.data.new_empty(0, dtype=native(weight.header.encoding.decoded))
        self.register_buffer("_like", like, persistent=False)
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(bias))

    @property
    def quantized(self) -> Quantized:
        return Quantized(Header.loads(self._header), self.weight_data, self.weight_order)

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for code that reads a layer's weight and does not call it."""
        weights = quantized.dequantize(self.weight_data, self._header).to(self._like.dtype)
        return weights if self.weight_order is None else weights[:, self.weight_order.argsort()]

    def forward(self, x: Tensor) -> Tensor:
        # As attributes, buffers are found only after a failed look-up, which would be a tenth of a step.
        bias, data, order = self.bias, self._buffers["weight_data"], self._buffers["weight_order"]
        if not x.is_floating_point():
            raise TypeError(f"a quantised layer takes floats, not {x.dtype}")
        if torch.compiler.is_compiling():
            if x.shape[-1] != self.in_features:
                raise ValueError(f"the layer takes {self.in_features} features, not {x.shape[-1]}")
            if (kind := x.device.type) in _AUTOCAST_DEVICES and torch.is_autocast_enabled(kind):
                x = x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(kind))
            x, bias = (
                x if order is None else x.index_select(-1, order),
                bias if bias is None else bias.to(x.dtype),
            )
            return quantized.linear(x, data, self._header, bias, x.dtype)
        if lowered := autocast_type(x):
            x = x.to(lowered)
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.to(x.dtype)
        weight = Quantized(Header.loads(self._header), data, order, True)
        return api.matmul(x, weight, dtype=x.dtype, epilogue=bias_epilogue(bias, None))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.quantized.format}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight_header"] = torch.tensor(
            [*self._header.encode()], dtype=torch.uint8, device="cpu"
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Take on the stored format, which may differ from the present one, before the tensors are copied."""
        *_, missing, _, errors = arguments
        parts = {name: state[key] for name in _PARTS if (key := f"{prefix}weight_{name}") in state}
        if parts:
            try:
                self._prepare_for(Quantized.from_state(parts))
            except (ValueError, TypeError) as error:
                errors.append(f"tensor {prefix + 'weight'!r}: {error}")
                return
        else:
            missing.append(f"{prefix}weight_header")
        rest = {key: value for key, value in state.items() if key != f"{prefix}weight_header"}
        super()._load_from_state_dict(rest, prefix, *arguments)

    def _prepare_for(self, weight: Quantized) -> None:
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"its shape is {weight.shape}, and the layer's {(self.out_features, self.in_features)}"
            )
        self._header, device = weight.header.dumps(), self.weight_data.device
        if self.weight_data.shape != weight.data.shape:
            self.weight_data = torch.empty_like(weight.data, device=device)
        if (self.weight_order is None) != (weight.order is None):
            self.weight_order = (
                None if weight.order is None else torch.empty_like(weight.order, device=device)
            )
        if self._like.is_meta:  # `assign=True` replaces only what is stored
            self._like = torch.empty_like(self._like, device=weight.data.device)


def quantize(
    model: nn.Module, format: str, *, group: int | None = None, skip: Iterable[str] = ()
) -> nn.Module:
    """Replace the model's `nn.Linear` layers by quantised ones, all or none, and return the model.

    The `Conv1D` of `transformers`, which is a transposed linear layer, is replaced too. Subclasses, which may
    compute something else, are not.

    Args:
        format, group: as for `anymul.quantize`.
        skip: the names of layers to leave as they are, or patterns such as "*.gate".
    """
    rounding.header_for(format, parse(torch.float32), group or 1, group)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = [
        (name, x) for name, x in model.named_modules(remove_duplicate=False) if _weight_of(x) is not None
    ]
    if unused := [x for x in patterns if not any(fnmatch.fnmatchcase(name, x) for name, _ in layers)]:
        raise ValueError(f"quantize: no linear layer has a name like {unused[0]!r}")
    skipped = {x for name, x in layers if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)}
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in layers:
        if layer not in replacements and layer not in skipped:
            try:
                replacements[layer] = _replacement(layer, format, group)
            except (ValueError, TypeError) as error:
                raise type(error)(f"layer {name!r}: {error}") from None
    for name, layer in layers:
        if name and layer in replacements:
            model.set_submodule(name, replacements[layer])
    return replacements.get(model, model)


def _weight_of(layer: nn.Module) -> Tensor | None:
    """Return the (N, K) weight of a layer that is linear."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return layer.weight.T
    return layer.weight if kind is nn.Linear and layer.weight.numel() else None


def _replacement(layer: nn.Module, format: str, group: int | None) -> QuantizedLinear:
    weight: Any = _weight_of(layer)
    if weight.is_meta:  # a model that waits for `load_state_dict`
        n, k = weight.shape
        header = rounding.header_for(format, parse(weight.dtype), k, group)
        rounded = Quantized(header, weight.new_empty((n, header.encoding.row_bytes(k)), dtype=torch.uint8))
    else:
        rounded = api.quantize(weight, format, group=group)
    return QuantizedLinear(rounded, layer.bias).train(layer.training).to(weight.dtype)
