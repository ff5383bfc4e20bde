"""What `torch.compile` sees of a call. Dynamo reads `matmul` below, and none of anymul's planning."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.epilogues import text
from anymul.epilogues.tracing import Epilogue, Function, trace
from anymul.options import Options
from anymul.torch.operators import restored

_outside_the_graph = torch.compiler.disable(api.matmul)


def matmul(a: Any, b: Any, out: Any, epilogue: Epilogue | None, options: tuple[Any, ...]) -> Any:
    arguments = epilogue.arguments if epilogue else ()
    arrays = [x for x in arguments if isinstance(x, Tensor)]
    numbers = [x for x in arguments if isinstance(x, (int, float, complex))]
    kinds = tuple("none" if x is None else "array" if isinstance(x, Tensor) else "number" for x in arguments)
    keywords = dict(zip(Options._fields, options, strict=True))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or len(numbers) != kinds.count("number"):
        return _outside_the_graph(a, b, out, epilogue=epilogue, **keywords)
    source = _source(epilogue.function, epilogue.activation, epilogue.keywords, kinds) if epilogue else None
    return _in_the_graph(a, b, out, source, arrays, numbers, **keywords)


@torch.compiler.assume_constant_result
def _source(
    function: Function, activation: Function | None, keywords: tuple[str, ...], kinds: tuple[str, ...]
) -> str:
    types = {"none": type(None), "array": Tensor, "number": float}
    return text.dumps(trace(function, activation, keywords, *(types[kind] for kind in kinds)))


@torch.compiler.allow_in_graph
def _in_the_graph(
    a: Tensor,
    b: Tensor,
    out: Any,
    source: str | None,
    arrays: list[Tensor],
    numbers: list[Any],
    **options: Any,
) -> Tensor:
    """The next stage runs this on fake tensors, and records the operators that the front end calls."""
    return api.matmul(a, b, out, epilogue=restored(source, arrays, numbers), **options)
