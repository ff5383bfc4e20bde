"""Checks that need JAX to start with two devices. `test_jax.py` runs this file."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import anymul

HOST = np.arange(16, dtype="f4").reshape(4, 4)
first, second = jax.devices()
free = jnp.asarray(HOST)


def check(a, b):
    """The values, type, placement and commitment are those of `@`."""
    for result, expected in [
        (anymul.matmul(a, b), a @ b),
        (anymul.matmul(a, b[:, 0]), a @ b[:, 0]),
        (anymul.gemm(a, b, b), a @ b + b),
    ]:
        np.testing.assert_array_equal(result, expected)
        assert jax.typeof(result) == jax.typeof(expected)
        assert result.sharding.is_equivalent_to(expected.sharding, result.ndim)
        assert result.committed == expected.committed


for pair in [
    (free, free),
    (HOST, free),
    (free, jax.device_put(HOST, second)),
    (HOST, jax.device_put(HOST, second)),
]:
    check(*pair)
    check(*reversed(pair))
with pytest.raises(ValueError, match="devices"):
    anymul.matmul(jax.device_put(HOST, first), jax.device_put(HOST, second))

for devices in ([first, second], [second]):
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(np.array(devices), ("x",), axis_types=(kind,))
        rows, whole = (jax.device_put(HOST, NamedSharding(mesh, PartitionSpec(x, None))) for x in ("x", None))
        np.testing.assert_array_equal(anymul.matmul(free, free) + rows, HOST @ HOST + HOST)
        for context in (nullcontext, lambda: jax.set_mesh(mesh)):  # noqa: B023
            with context():
                for pair in [(free, free), (rows, whole)]:
                    check(*pair)
                integers = free.astype("i4")
                np.testing.assert_array_equal(anymul.matmul(integers, integers, modulus=7), HOST @ HOST % 7)


def step(matmul):
    return jax.grad(lambda a, b: (matmul(a, b) ** 2).sum(), (0, 1))


def check_transformed(transform, a, b):
    found, expected = (jax.tree.leaves(jax.jit(transform(f))(a, b)) for f in (anymul.matmul, jnp.matmul))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


check_transformed(step, HOST, jax.device_put(HOST, second))
for devices in ([first, second], [second]):
    mesh = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Auto,))
    specs = PartitionSpec(None, "x"), PartitionSpec("x", None)
    columns, rows = (jax.device_put(HOST, NamedSharding(mesh, spec)) for spec in specs)
    check_transformed(step, columns, rows)  # K is split
    check_transformed(step, rows, free)
    on_shards = partial(jax.shard_map, mesh=mesh, in_specs=(specs[1], PartitionSpec()), out_specs=specs[1])
    check_transformed(lambda matmul: step(on_shards(matmul)), rows, free)  # noqa: B023
    with jax.set_mesh(Mesh(np.array(devices), ("x",), axis_types=(AxisType.Explicit,))):
        rows, whole = (jax.device_put(HOST, spec) for spec in (specs[1], PartitionSpec()))
        check_transformed(lambda matmul: jax.vmap(matmul, (0, None)), rows, whole)
        check_transformed(lambda matmul: matmul, rows, whole)
np.testing.assert_array_equal(
    jax.pmap(anymul.matmul)(*[HOST.reshape(2, 2, 4)[..., :2]] * 2)[0], HOST[:2, :2] @ HOST[:2, :2]
)
