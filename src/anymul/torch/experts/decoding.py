"""A mixture-of-experts layer for a few tokens on CUDA, where the host's time is most of the cost.

Each half is planned once for its tensors' signatures, and then only allocates and launches:

    sort -> up, gathering its rows -> SwiGLU   |   or the model's own gate   |   down -> combine
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from anymul.arrays.torch import LIBRARY, signature
from anymul.core import dtypes, forking, table
from anymul.core.epilogue.tracing import Epilogue, epilogue
from anymul.core.options import Options
from anymul.core.problem import dense
from anymul.dispatch import grouped
from anymul.dispatch.plan import Plan
from anymul.torch.experts.passes import TYPES

_WORD = 4  # bytes of an entry in the sort's table
_halves: table.Table[Hashable, Callable[..., Any] | None] = table.forgettable(1024)
_address = Tensor.data_ptr


@epilogue
def _biased(acc: Any, bias: Any) -> Any:
    return acc + bias


def up(is_transposed: bool, is_swiglu: bool, *tensors: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the projected rows in the order of their experts, and the sort's table; or None to decline.

    The tensors are the tokens, their choices, the weights and any bias.
    """
    return _call(_plan_up, (is_transposed, is_swiglu), tensors)


def down(is_transposed: bool, *tensors: Tensor) -> Tensor | None:
    """Return each token's result, or None. The tensors are the rows, shares, table, weights and any bias."""
    return _call(_plan_down, (is_transposed,), tensors)


def _call(planner: Callable[..., Any], flags: tuple[bool, ...], tensors: tuple[Tensor, ...]) -> Any:
    key = planner, flags, *map(signature, tensors)
    if (half := _halves.get(key)) is None:
        # Only a tensor that nothing follows or traces has a tuple for its signature.
        if not all(type(x) is tuple for x in key[2:]) or not _suits(tensors):
            return None
        with forking.postponed():
            half = _halves.keep(key, planner(*flags, *tensors))
    return half and half(*tensors)


def _suits(tensors: tuple[Tensor, ...]) -> bool:
    rows, by_choice = tensors[:2]
    if not all(x.is_cuda and x.device == rows.device and x.numel() and not x.is_neg() for x in tensors):
        return False
    if not grouped.reads_through_index(LIBRARY.device(rows)):
        return False
    from anymul.backends.cuda.kernels.routing.host import MOST_CHOICES

    is_of_one_type = all(x.dtype is rows.dtype for x in tensors[2:] if x.is_floating_point())
    return rows.dtype in TYPES and is_of_one_type and by_choice.numel() <= MOST_CHOICES


def _with(bias: tuple[Tensor, ...]) -> Epilogue | None:
    return _biased(bias[0][:, None]) if bias else None


def _multiplier(plan: Plan) -> Callable[..., Tensor]:
    """Return the plan's product, as a function that takes the addresses of its integer arrays."""
    launch, device, problem = plan.launch, plan.device, plan.problem
    assert launch and device and problem
    allocate = LIBRARY.allocator(dense(problem.c.dtype, problem.c.shape[1:]), device)
    allocate_scratch = plan.scratch and LIBRARY.allocator(dense(dtypes.uint8, (plan.scratch,)), device)

    def multiply(stream: Any, a: Tensor, b: Tensor, *extras: int) -> Tensor:
        c, scratch = allocate(a), allocate_scratch(a) if allocate_scratch else None
        launch(
            stream,
            _address(a),
            _address(b),
            _address(c),
            None if scratch is None else _address(scratch),
            *extras,
        )
        return c

    return multiply


def _plan_up(
    is_transposed: bool, is_swiglu: bool, tokens: Tensor, choices: Tensor, weights: Tensor, *bias: Tensor
) -> Any:
    from anymul.backends.cuda.kernels.routing import host

    if len(choices) != len(tokens) or choices.is_floating_point():
        return None
    device, experts, count = LIBRARY.device(tokens), len(weights), choices.numel()
    allocate, stream = (
        LIBRARY.allocator(dense(dtypes.int32, (experts + 2 * count,)), device),
        LIBRARY.stream(device),
    )
    offsets, sources, _ = allocate(tokens).split([experts, count, count])
    b = weights if is_transposed else weights.mT
    multiply = _multiplier(grouped.plan_indexed(tokens, b, sources, offsets, _with(bias)))
    sort = host.sort(device, LIBRARY.view(choices), experts)  # type: ignore[arg-type]
    dtype, width = LIBRARY.view(tokens).dtype, b.shape[2] // 2
    gate = is_swiglu and host.swiglu(device, dtype, count, width, False)  # type: ignore[arg-type]
    allocate_gated = LIBRARY.allocator(dense(dtype, (count, width)), device)

    def run(tokens: Tensor, choices: Tensor, weights: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor]:
        on, start = stream(tokens), _address(sorted_ := allocate(tokens))
        sort(on, _address(choices), 0, start, None)
        rows = multiply(on, tokens, weights, *map(_address, bias), start + _WORD * experts, start)
        if not gate:
            return rows, sorted_
        gate(on, _address(rows), 0, _address(gated := allocate_gated(tokens)), None)
        return gated, sorted_

    return run


def _plan_down(
    is_transposed: bool, rows: Tensor, shares: Tensor, sorted_: Tensor, weights: Tensor, *bias: Tensor
) -> Any:
    from anymul.backends.cuda.kernels.routing import host

    device, experts, b = LIBRARY.device(rows), len(weights), weights if is_transposed else weights.mT
    if len(rows) != shares.numel() or not shares.is_floating_point():
        return None
    multiply = _multiplier(grouped.plan("m", rows, b, sorted_[:experts], None, _with(bias), Options()))
    result, order = (
        dense(LIBRARY.view(rows).dtype, (len(shares), b.shape[2])),
        dense(dtypes.int32, tuple(shares.shape)),
    )
    combine = host.combine(device, result.dtype, order, result.columns, LIBRARY.view(shares))  # type: ignore[arg-type]
    allocate, stream, places = (
        LIBRARY.allocator(result, device),
        LIBRARY.stream(device),
        _WORD * (experts + len(rows)),
    )

    def run(rows: Tensor, shares: Tensor, sorted_: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
        on, start = stream(rows), _address(sorted_)
        rows, result = multiply(on, rows, weights, *map(_address, bias), start), allocate(rows)
        combine(on, _address(rows), _address(shares), _address(result), None, start + places)
        return result

    return run
