"""JAX arrays, concrete and traced."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import anymul
from anymul.core.problem import dense

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU's memory too
jax = pytest.importorskip("jax")
jnp = jax.numpy

A, B = np.arange(12).reshape(3, 4) - 5, np.arange(8).reshape(4, 2) - 3
eager_and_jit = pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])


@pytest.fixture(params=["cpu", "hosted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, set_environment):
    """With "hosted", the CPU's kernels are launched from inside an XLA program, as CUDA's are."""
    if request.param != "hosted":
        return request.param
    monkeypatch.setattr("anymul.arrays.jax.LIBRARY.keeps_stream", lambda device: True)
    monkeypatch.setattr("anymul.arrays.jax.LIBRARY.view_like", lambda x, shape, order: dense(x.dtype, shape))
    monkeypatch.setattr("jax.experimental.buffer_callback.ExecutionContext.stream", None)
    set_environment()
    return "cpu"


@pytest.fixture
def put(device):
    return lambda array, dtype="float32": jax.device_put(array.astype(dtype), jax.devices(device)[0])


@eager_and_jit
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "complex64"])
def test_products(put, planned, wrap, dtype):
    a, b = put(A, dtype), put(B, dtype)
    jax.clear_caches()
    result = wrap(anymul.matmul)(a, b)
    assert (result.dtype, result.devices()) == (a.dtype, a.devices())
    np.testing.assert_array_equal(result, A.astype(dtype) @ B.astype(dtype))
    assert len(planned) == 1


@eager_and_jit
def test_options(put, wrap):
    a, b = put(A), put(B)
    np.testing.assert_array_equal(
        wrap(partial(anymul.linear, activation="relu"))(a, b.T, b[0]), np.maximum(A @ B + B[0], 0)
    )
    np.testing.assert_array_equal(
        wrap(partial(anymul.matmul, axes=[(0, 1), (0, 1), (1, 0)], order="F"))(a, b), (A @ B).T
    )
    np.testing.assert_array_equal(
        wrap(partial(anymul.matmul, modulus=7))(put(A, "i4"), put(B, "i4")), A @ B % 7
    )
    np.testing.assert_array_equal(wrap(anymul.gemm)(a[:, :0], b[:0], b[0]), [B[0]] * 3)
    assert wrap(anymul.matmul)(a[0], a[1]) == A[0] @ A[1]
    assert wrap(partial(anymul.gemm, alpha=0.5))(put(A, "i4"), put(B, "i4")).dtype == "float32"


def test_fp8(put):
    np.testing.assert_array_equal(anymul.matmul(put(A, jnp.float8_e4m3fn), put(B, jnp.float8_e4m3fn)), A @ B)


def test_calls_in_flight_keep_their_own_numbers_and_scratch(put):
    host = np.random.default_rng(0).integers(-3, 4, (2, 9, 60_000))
    a, b, expected = put(host[0]), put(host[1].T), host[0] @ host[1].T
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: anymul.gemm(a * i, b, alpha=float(i)), range(2, 26)))
    for i, result in enumerate(results, 2):
        np.testing.assert_array_equal(result, i * i * expected)


def test_an_operand_in_another_layout(put):
    from jax.experimental.layout import Format, Layout

    a = jax.device_put(put(A), Format(Layout((1, 0)), put(A).sharding))
    np.testing.assert_array_equal(anymul.matmul(a, put(B)), A @ B)


def test_refused_scratch_runs_in_panels(put, monkeypatch):
    from anymul.arrays import xla

    host = np.random.default_rng(0).integers(-3, 4, (2, 5, 9, 60_000))
    a, b, hosted = put(host[0]), put(host[1].mT), xla.hosted
    if not (wanted := anymul.plan(a, b).scratch):
        pytest.skip("this product takes no scratch")

    def refuse(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(xla, "hosted", lambda *given: refuse if given[-1] >= wanted else hosted(*given))
    anymul.dispatch.plan_cache.forget()
    np.testing.assert_array_equal(anymul.matmul(a, b), host[0] @ host[1].mT)
    anymul.dispatch.plan_cache.forget()


def test_linear_reads_the_weight_where_it_lies(put, planned):
    for x in (A, A[0], A[None]):
        np.testing.assert_array_equal(anymul.linear(put(x), put(B.T)), x @ B)
    assert planned[0].problem.b.column_major


def test_results_are_new_arrays(put):
    a = put(A)
    first, second = anymul.matmul(a[0], a[0]), anymul.matmul(a[0], a[1])
    assert (first, second) == (A[0] @ A[0], A[0] @ A[1])


def test_gradients_and_vmap():
    x, weight = jnp.asarray(A, "f4") / 9, jnp.asarray(B.T, "f4")
    ours = jax.grad(lambda w: jax.vmap(lambda row: anymul.linear(row, w, activation="gelu"))(x).sum())
    theirs = jax.grad(lambda w: jax.nn.gelu(jnp.matmul(x, w.T, precision="highest"), approximate=False).sum())
    np.testing.assert_allclose(ours(weight), theirs(weight), atol=1e-6)


def test_concrete_arrays_inside_jit(put):
    a, b = put(A), put(B)
    np.testing.assert_array_equal(jax.jit(lambda scale: scale * anymul.matmul(a, b))(2), 2 * A @ B)


def test_numpy_arrays_mix_in():
    with jax.default_device(jax.devices("cpu")[0]):
        result = anymul.matmul(A.astype("f8"), jnp.asarray(B, "f4"))
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, A @ B)


@eager_and_jit
def test_bad_input(put, wrap):
    a, b = put(A), put(B)
    with pytest.raises(ValueError, match=r"\(3, 4\) @ \(3, 4\)"):
        wrap(anymul.matmul)(a, a)
    with pytest.raises(TypeError, match="out="):
        wrap(anymul.matmul)(a, b, a[:, :2])
    with pytest.raises(TypeError, match="jax_enable_x64"):
        wrap(partial(anymul.matmul, dtype="float64"))(a, b)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def type_of(array):
    return array.dtype, array.weak_type


@eager_and_jit
@pytest.mark.parametrize(
    ("number", "dtype"), [(1.5, "bfloat16"), (3, "uint32"), (1.5, "int8"), (2j, "float32"), (1.5, None)]
)
def test_a_weakly_typed_array_has_no_say_in_the_dtype(on_the_cpu, wrap, number, dtype):
    weak = jnp.full((4, 4), number)
    other = jnp.asarray(A.T @ A % 3, dtype) if dtype else weak
    anymul.matmul(weak.astype(weak.dtype), other)  # so that there is a plan to be misled by
    for ours, theirs, inputs in [
        (anymul.matmul, jnp.matmul, (weak, other)),
        (anymul.matmul, jnp.matmul, (other[0], weak)),
        (anymul.gemm, lambda a, b, c: a @ b + c, (other, other, weak)),
        (anymul.gemm, lambda a, b, c: a @ b + c, (weak, weak, other)),
    ]:
        result, expected = wrap(ours)(*inputs), theirs(*inputs)
        assert type_of(result) == type_of(expected)
        np.testing.assert_array_equal(result, expected)


def test_weakly_typed_arrays_reach_the_kernels_and_obey_dtype(on_the_cpu, planned):
    weak = jnp.full((4, 4), 1.5)
    assert type_of(anymul.matmul(weak, weak, dtype="float32")) == ("float32", False)
    assert planned


def test_a_result_is_committed_only_if_an_input_is(put):
    fixed = put(A.T @ A)
    with jax.default_device(fixed.device):
        free = jnp.asarray(A.T @ A, "f4")
    for _ in range(2):
        for a, b, c in [(free, free, free), (fixed, free, free), (free, fixed, free), (free, free, fixed)]:
            assert anymul.gemm(a, b, c).committed == (a @ b + c).committed
            assert anymul.matmul(a, b).committed == (a @ b).committed
            assert anymul.matmul(a[:0], b).committed == (a[:0] @ b).committed
            assert anymul.matmul(a, b).device == fixed.device


def run(*arguments, **variables):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **variables}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def test_placement_on_several_devices_is_jaxs():
    script = Path(__file__).with_name("jax_on_two_devices.py")
    ran = run(script, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert ran.returncode == 0, ran.stderr


def test_a_jax_without_buffer_callback_is_named():
    program = """if True:
        import sys, anymul, jax.numpy as jnp
        sys.modules["jax.experimental.buffer_callback"] = None
        anymul.matmul(jnp.ones(2), jnp.ones(2))
    """
    assert "needs JAX 0.7 or newer" in run("-c", program).stderr.splitlines()[-1]


def test_what_is_assumed_of_jaxs_unstable_api():
    """The "hosted" device above pins `buffer_callback`."""
    from anymul.arrays import jax_private

    a = jax.device_put(A.astype("i4"), jax.devices("cpu")[0])
    assert jax_private.axis_order(a) == (0, 1)
    assert ctypes.string_at(jax_private.address(a), a.nbytes) == A.astype("i4").tobytes()
    assert jax_private.buffer_address(a) == jax_private.address(a)

    def traced(x):
        with jax_private.outside_any_trace():
            concrete = jnp.ones(2)
        assert [isinstance(y, jax_private.Tracer) for y in (x, jnp.ones(2), concrete)] == [True, True, False]

    jax.jit(traced)(a)
