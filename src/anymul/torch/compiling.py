"""What `torch.compile` sees of a call.

Dynamo reads `matmul` below and the epilogue's own function, so that it notices when that changes. It reads
none of anymul's planning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.core.contractions.equations import Axes
from anymul.core.epilogue import text
from anymul.core.epilogue.tracing import Epilogue, express
from anymul.core.options import Options
from anymul.dispatch import contractions

_CONCRETE = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_outside_the_graph = torch.compiler.disable(api.matmul)
_nearest_outside_the_graph = torch.compiler.disable(api.nearest)
_grouped_outside_the_graph = torch.compiler.disable(api.grouped_matmul)
_contract_outside_the_graph = torch.compiler.disable(contractions.contract)


def matmul(a: Any, b: Any, out: Any, epilogue: Epilogue | None, options: tuple[Any, ...]) -> Any:
    keywords = dict(zip(Options._fields, options, strict=True))
    recorded = _recorded(epilogue)
    if recorded is None or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return _outside_the_graph(a, b, out, epilogue=epilogue, **keywords)
    return _in_the_graph([a, b], out, *recorded, **keywords)


def grouped_matmul(
    a: Any, b: Any, offsets: Any, out: Any, epilogue: Epilogue | None, keywords: dict[str, Any]
) -> Any:
    recorded = _recorded(epilogue)
    if recorded is None or not all(isinstance(x, Tensor) for x in (a, b, offsets)):
        return _grouped_outside_the_graph(a, b, offsets, out, epilogue=epilogue, **keywords)
    return _in_the_graph([a, b, offsets], out, *recorded, **keywords)


def _recorded(epilogue: Epilogue | None) -> tuple[list[text.Node], list[Tensor], list[Any]] | None:
    """Return the epilogue's nodes, tensors and numbers, or None if it has other arguments."""
    arguments = epilogue.arguments if epilogue else ()
    arrays = [i for i, x in enumerate(arguments) if isinstance(x, Tensor)]
    scalars = [i for i, x in enumerate(arguments) if isinstance(x, (int, float, complex))]
    others = [x for i, x in enumerate(arguments) if x is not None and i not in arrays + scalars]
    if others:
        return None
    nodes: list[text.Node] = []
    if epilogue:
        function, activation, names = epilogue.function, epilogue.activation, epilogue.keywords
        nodes = text.nodes_of(express(function, activation, names, len(arguments), arrays, scalars))
    return nodes, [arguments[i] for i in arrays], [arguments[i] for i in scalars]


@torch.compiler.allow_in_graph
def _in_the_graph(
    operands: list[Tensor],
    out: Any,
    nodes: list[text.Node],
    arrays: list[Tensor],
    numbers: list[Any],
    **options: Any,
) -> Tensor:
    """Call `matmul`, or with offsets `grouped_matmul`. AOTAutograd runs this on fake tensors."""
    epilogue = (
        text.loads(text.dumps([_fixed(node) for node in nodes], _fixed(numbers)), arrays) if nodes else None
    )
    multiply: Any = api.matmul if len(operands) == 2 else api.grouped_matmul
    return multiply(*operands, out, epilogue=epilogue, **options)


def contract(request: tuple[Any, ...], operands: Sequence[Any], out: Any) -> Any:
    if not all(isinstance(x, Tensor) for x in operands):
        return _contract_outside_the_graph(request, operands, out)
    subscripts, *options = request
    return _contract_in_the_graph(
        subscripts if isinstance(subscripts, str) else tuple(subscripts), options, list(operands), out
    )


@torch.compiler.allow_in_graph
def _contract_in_the_graph(subscripts: Any, options: list[Any], operands: list[Tensor], out: Any) -> Tensor:
    """Contract fake tensors. The subscripts are a string, or `tensordot`'s axes as a plain tuple."""
    request = subscripts if isinstance(subscripts, str) else Axes.of(subscripts), *options
    return contractions.contract(request, operands, out)


def nearest(x: Any, y: Any, k: int, metric: str, dtype: Any, device: Any) -> Any:
    are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
    search = _nearest_in_the_graph if are_tensors else _nearest_outside_the_graph
    return search(x, y, k, metric, dtype=dtype, device=device)


@torch.compiler.allow_in_graph
def _nearest_in_the_graph(x: Tensor, y: Tensor, k: int, metric: str, **options: Any) -> tuple[Tensor, Tensor]:
    return api.nearest(x, y, int(k), metric, **options)


def _fixed(values: Sequence[Any]) -> tuple[Any, ...]:
    """Return the values, with the compiler's symbolic numbers fixed at what they are now."""
    return tuple(_CONCRETE[type(value)](value) if type(value) in _CONCRETE else value for value in values)
