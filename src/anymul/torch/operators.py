"""The operators in `torch.ops.anymul`, through which compilers, tracers and dispatch modes see a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.api import affine, distances
from anymul.arrays import torch_private
from anymul.arrays.torch import LIBRARY, PyTorch, is_followed, memory_signature, native
from anymul.core import dtypes, semirings, shapes
from anymul.core.epilogue import text
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch.promotion import resolve_types

OPTIONS = (
    'ScalarType? dtype=None, str casting="same_kind", str precision="full", int? modulus=None, '
    "str? device_name=None, str? kernel_name=None, str? semiring=None, bool batch_invariant=False"
)
_RENAMED = {"device": "device_name", "kernel": "kernel_name"}  # PyTorch's compilers have uses for these names
_library = torch.library.Library("anymul", "DEF")


class _ByMemory(PyTorch):
    """Tensors as an operator's kernel gets them, whatever transform or mode is active above it."""

    signature = staticmethod(memory_signature)


_BY_MEMORY = _ByMemory()


def record(a: Tensor, b: Tensor, epilogue: Epilogue | None, options: dict[str, Any]) -> Tensor:
    """Make the call as one operator, which a tracer or a dispatch mode can record."""
    if epilogue is None:
        return torch.ops.anymul.matmul.default(a, b, **named(options))
    return torch.ops.anymul.fused_matmul.default(a, b, *as_text(epilogue), **named(options))


def named(options: dict[str, Any]) -> dict[str, Any]:
    """Return a call's options as an operator takes them."""
    given = {
        _RENAMED.get(name, name): str(value) if name in _RENAMED else value for name, value in options.items()
    }
    if "dtype" in given:
        given["dtype"] = native(dtypes.parse(given["dtype"]))
    return given


def as_text(epilogue: Epilogue) -> tuple[str, list[Tensor]]:
    """Return an epilogue as an operator takes it."""
    return text.dumps(text.nodes_of(epilogue.key.expression), epilogue.numbers), list(epilogue.arrays)


def options_of(named: dict[str, Any]) -> Options:
    return Options(**_options(**named)).checked()


def _options(device_name: str | None = None, kernel_name: str | None = None, **others: Any) -> dict[str, Any]:
    return {"device": device_name, "kernel": kernel_name, **others}


def _run(a: Tensor, b: Tensor, source: str = "", arrays: Sequence[Tensor] = (), **named: Any) -> Tensor:
    epilogue = text.loads(source, arrays) if source else None
    with torch_private.without_autocast():
        return api.matmul(a, b, epilogue=epilogue, **_options(**named)).contiguous()


def check_not_meta(first: Tensor, *others: Tensor | None) -> None:
    """Raise if only `others` are on the meta device, for which PyTorch returns a fake kernel's garbage."""
    if not first.is_meta and any(other is not None and other.is_meta for other in others):
        advice = "a model that was made there is loaded with assign=True"
        raise ValueError(f"matmul: the tensors are on two devices, {first.device} and meta; {advice}")


def _fake(a: Tensor, b: Tensor, source: str = "", arrays: Sequence[Tensor] = (), **named: Any) -> Tensor:
    """Return an empty result, without `shapes.arrange`, which would fix symbolic sizes at their values."""
    check_not_meta(a, b, *arrays)
    inputs = [dtypes.parse(tensor.dtype) for tensor in (a, b, *arrays)]
    epilogue = text.loads(source, arrays) if source else None
    *_, dtype = resolve_types(LIBRARY, inputs, None, epilogue, options_of(named))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: mismatch in the core dimension of {tuple(a.shape)} @ {tuple(b.shape)}")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    for array in arrays:
        shapes.check_broadcasts(tuple(array.shape), shape)
    return a.new_empty(shape, dtype=native(dtype))


def _differentiating(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the operator's autograd kernel, which leaves the derivatives to `anymul.matmul`."""

    def kernel(a: Tensor, b: Tensor, *fused: Any, **options: Any) -> Tensor:
        if is_followed([a, b, *(fused[1] if fused else ())]):
            return _run(a, b, *fused, **options)
        with torch_private.below_autograd():
            return operator(a, b, *fused, **options)

    return kernel


for _name, _fused in (("matmul", ""), ("fused_matmul", "str epilogue, Tensor[] arrays, ")):
    _library.define(
        f"{_name}(Tensor a, Tensor b, {_fused}*, {OPTIONS}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
    )
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, _differentiating(getattr(torch.ops.anymul, _name).default), "Autograd")
    torch.library.register_fake(f"anymul::{_name}", _fake, lib=_library)


def nearest(
    x: Tensor, y: Tensor, k: int, metric: str, dtype: torch.dtype, device: Any
) -> tuple[Tensor, Tensor]:
    """Make a search of tensors that need no gradient as one operator."""
    return torch.ops.anymul.nearest.default(x, y, k, metric, dtype, None if device is None else str(device))


def _search(
    x: Tensor, y: Tensor, k: int, metric: str, dtype: torch.dtype, device: str | None
) -> tuple[Tensor, ...]:
    if not (memory_signature(x) and memory_signature(y)):
        raise TypeError("nearest: these tensors have no memory that a kernel can read")
    found = distances.search(_BY_MEMORY, x, y, k, semirings.named(metric), dtype, device)
    return tuple(each.clone() for each in found)  # an operator's results may not be views of one array


def _fake_search(
    x: Tensor, y: Tensor, k: int, metric: str, dtype: torch.dtype, device: str | None
) -> tuple[Tensor, ...]:
    check_not_meta(x, y)
    return tuple(x.new_empty((x.shape[0], k), dtype=each) for each in (dtype, torch.int64))


_library.define(
    "nearest(Tensor x, Tensor y, int k, str metric, ScalarType dtype, str? device_name) -> (Tensor, Tensor)"
)
_library.impl("nearest", _search, "CompositeExplicitAutograd")
torch.library.register_fake("anymul::nearest", _fake_search, lib=_library)

_library.define("gemm(Tensor a, Tensor b, Tensor? c=None, *, Scalar alpha=1, Scalar beta=1) -> Tensor")
_library.impl("gemm", affine.gemm, "CompositeImplicitAutograd")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None) -> Tensor")
_library.impl("linear", affine.linear, "CompositeImplicitAutograd")
