"""The launch of the Hopper kernel's main loop."""

from __future__ import annotations

from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import stores
from anymul.backends.cuda.common.arguments import OperandDescriptor, Schedule
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct
from anymul.backends.cuda.kernels.hopper import epilogue, resources
from anymul.backends.cuda.kernels.hopper.arguments import SHIFT_GRAIN, HopperSizes, HopperTiling
from anymul.backends.cuda.steps import Number, Step, TensorMap
from anymul.core.symbolic import maximum, minimum

_LONGEST_RUN, _LEAST_WAVES = 16, 32  # of a pooled product's tiles


def main_loop(product: TiledProduct[HopperTiling], inputs: LoopInputs) -> Step:
    """Return the launch that multiplies the tiles which `inputs.predicate` admits."""
    config, store_sizes = product.config, resources.store_sizes(product)
    gathers, n_remainder, rows = (
        resources.can_gather(product.a) and not config.pack,
        config.n_remainder,
        config.warpgroup_rows,
    )
    recipe, a, b, schedule, predicate = inputs
    copied, shifts = resources.copied_rows(product), resources.may_shift(product.problem, recipe)
    if product.problem.ragged == "k":
        a, b = _windowed(a), _windowed(b)
    if gathers:
        a = product.a.gathered()
    elif copied < rows and isinstance(a.source, TensorMap):
        a = a._replace(source=replace(a.source, rows=copied))
    if n_remainder and isinstance(b.source, TensorMap):
        block = (config.depth, n_remainder) if b.transposed else (n_remainder, config.depth)
        b = b._replace(n_remainder=replace(b.source, block=block))
    sizes = HopperSizes(
        roles=resources.roles(config, gathers),
        groups=config.rows // rows,
        tiles_in_flight=1 + config.turns,
        cluster=config.cluster,
        rows=rows,
        columns=config.columns - n_remainder,
        n_remainder=n_remainder,
        width=config.width,
        depth=config.depth,
        stages=config.stages,
        gathers=gathers,
        indexed=gathers and product.a.is_indexed,
        copied_rows=copied,
        store=store_sizes,
        room=store_sizes.room(config.warps // 4),
        alternates=config.turns or _alternates(product),
        pooling=product.problem.pooling,
        shifts_rows=shifts,
        shifts_columns=shifts and not config.overlap and config.columns % SHIFT_GRAIN == 0,
    )
    result, c_descriptor = (
        stores.result(product, store_sizes.span > 0),
        epilogue.tensor_map(product, store_sizes),
    )
    if sizes.pooling > 1:
        schedule = _in_runs(schedule, product.card.sms)
    blocks = minimum(schedule.items.value, product.card.sms * resources.occupancy(product))
    return Step(
        "kernels.hopper.device.main_loop.multiply",
        (a, b, schedule, result, c_descriptor, predicate, recipe, sizes),
        blocks - blocks % config.cluster if config.cluster > 1 else blocks,
        registers=128 if config.warps == 4 else None,
        cluster=config.cluster,
        room=sizes.room,
    )


def _in_runs(schedule: Schedule, sms: int) -> Schedule:
    """Return the schedule with a run of tiles in each item. Decoding an item takes as long as a short K."""
    longest = maximum(1, minimum(_LONGEST_RUN, schedule.items.value // (_LEAST_WAVES * sms)))
    across = ceil_div(schedule.across.value, longest)
    run, items = (
        ceil_div(schedule.across.value, across),
        schedule.items.value // schedule.across.value * across,
    )
    return schedule._replace(across=Number(across), items=Number(items), run=Number(run))


def _alternates(product: TiledProduct[HopperTiling]) -> bool:
    """Whether the two halves of a pooled tile take turns, as in ping-pong. The ring must hold all of K."""
    config = product.config
    return (
        product.problem.pooling > 1 and config.warps == 8 and product.k <= config.depth * config.stages // 2
    )


def _windowed(descriptor: OperandDescriptor) -> OperandDescriptor:
    """Map an MN-major operand as a stack of windows, one stage deep, that start at each value of K.

    A box that starts above its window has zeros there, which lets a run of K have any length.
    """
    source = descriptor.source
    assert isinstance(source, TensorMap)
    (_, k, columns), stride = source.shape, source.strides[1]
    windows = replace(source, shape=(k, source.block[0], columns), strides=(stride, stride))
    return descriptor._replace(source=windows)
