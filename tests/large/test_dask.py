import os
import signal
import threading
import weakref

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster
from distributed.diagnostics.plugin import SchedulerPlugin
from typer.testing import CliRunner

import anymul
from anymul import accuracy
from anymul.cli import app
from anymul.core import dtypes
from anymul.large import blocks


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)


def assert_same(lazy, expected):
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((20, 30), (30, 25)),
        ((20, 5), (5, 25)),
        ((30,), (30,)),
        ((30,), (9, 30, 8)),
        ((9, 8, 30), (30,)),
        ((8, 1, 9, 16), (12, 16, 3)),
        ((8, 9, 16), (8, 16, 3)),
        ((9, 0), (0, 9)),
        ((0, 9), (9, 9)),
    ],
)
def test_chunks_need_not_line_up(left, right):
    a, b = numbers(*left), numbers(*right)
    assert_same(anymul.matmul(da.from_array(a, 7), da.from_array(b, 5)), a @ b)
    assert_same(anymul.matmul(a, da.from_array(b, 5)), a @ b)


def test_axes():
    a, b, axes = numbers(9, 4, 8), numbers(6, 4, 9), [(2, 0), (2, 0), (0, 2)]
    assert_same(anymul.matmul(da.from_array(a, 3), b, axes=axes), np.matmul(a, b, axes=axes))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.int8, {}),
        (np.int8, {"dtype": np.int32}),
        (np.int8, {"modulus": 128}),
        (np.int64, {"modulus": 2**63 - 25}),
        (np.bool_, {}),
        (np.complex64, {}),
        (np.float16, {}),
        (ml_dtypes.bfloat16, {}),
        (np.float32, {"dtype": np.float16}),
    ],
)
def test_options_mean_what_they_do_in_memory(dtype, options):
    a, b = numbers(9, 200, dtype=dtype), numbers(200, 8, dtype=dtype)
    if options.get("dtype") is np.float16:
        a += 2.0**-13 * a  # lost in the cast
    assert_same(anymul.matmul(da.from_array(a, (5, 30)), b, **options), anymul.matmul(a, b, **options))


@anymul.epilogue
def scaled(acc, bias, *, scale):
    return anymul.ops.relu(acc * scale + bias)


@pytest.mark.parametrize("depth", [30, 200])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 0.25), (np.int8, 0.5), (np.int8, 3)])
def test_epilogue_runs_once_on_the_finished_sum(dtype, scale, depth):
    a, b, bias = numbers(9, 200, dtype=dtype), numbers(200, 8, dtype=dtype), numbers(8, dtype=dtype)
    lazy = anymul.matmul(
        da.from_array(a, (5, depth)), b, epilogue=scaled(da.from_array(bias, 3), scale=scale)
    )
    assert_same(lazy, anymul.matmul(a, b, epilogue=scaled(bias, scale=scale)))


def test_linear_on_a_vector_and_gemm():
    x, weight, bias = numbers(20), numbers(9, 20), numbers(9)
    assert_same(anymul.linear(da.from_array(x, 6), weight, bias, "relu"), np.maximum(weight @ x + bias, 0))
    products = [anymul.gemm(da.from_array(weight, 6), x, bias, alpha=alpha) for alpha in (2, 3)]
    assert_same(products[1] - products[0], weight @ x)


@pytest.mark.parametrize("flipped", [False, True])
def test_gram_matrix_is_symmetric_for_half_the_work(flipped):
    values, _ = accuracy.operands("normal", dtypes.float32, 70, 1, 70)
    x, other = da.from_array(values, 30), da.from_array(values + 1, 30)
    lazy = anymul.matmul(x.T, x) if flipped else anymul.matmul(x, x.T)
    product = lazy.compute()
    np.testing.assert_array_equal(product, product.T)
    assert accuracy.Reference(*(values, values.T)[:: -1 if flipped else 1]).judge(product).passed
    assert len(lazy.dask.layers[lazy.name]) < 0.75 * len(
        (full := anymul.matmul(x, other)).dask.layers[full.name]
    )


def test_errors_come_before_any_work():
    a = da.ones((4, 4), chunks=2)
    with pytest.raises(ValueError, match=r"\(4, 4\) @ \(3, 4\)"):
        anymul.matmul(a, a[1:])
    with pytest.raises(TypeError, match="modulus"):
        anymul.matmul(a, a, modulus=7)
    with pytest.raises(TypeError, match="out="):
        anymul.matmul(a, a, np.empty((4, 4)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        anymul.matmul(a[a[:, 0] > 0], a)


def test_few_partial_sums_are_held_and_threaded_products_take_turns(monkeypatch):
    alive, counts, running, original = (
        weakref.WeakValueDictionary(),
        [],
        threading.Lock(),
        blocks.Series.extend,
    )

    def extend(*arguments):
        assert running.acquire(blocking=False)
        total = alive[len(counts)] = original(*arguments)
        counts.append(len(alive))
        running.release()
        return total

    monkeypatch.setattr(blocks.Series, "extend", extend)
    threads = anymul.get_num_threads()
    anymul.set_num_threads(2)
    try:
        with dask.config.set(num_workers=2):
            assert (
                anymul.matmul(da.ones((8, 2560), chunks=10), da.ones((2560, 9), chunks=10)).max().compute()
                == 2560
            )
    finally:
        anymul.set_num_threads(threads)
    assert len(counts) == 256 and max(counts) <= 16


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}),
        LocalCluster(
            **settings, scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.xdist_group("cluster")
def test_files_on_a_cluster(client, tmp_path):
    a, b = numbers(90, 300), numbers(300, 70)
    paths = [str(tmp_path / name) for name in ("a.npy", "b.npy", "c.npy")]
    np.save(paths[0], a)
    np.save(paths[1], b)
    options = ["-o", paths[2], "--memory", "40kB", "--scheduler", client.scheduler.address]
    outcome = CliRunner().invoke(app, ["multiply", *paths[:2], *options])
    assert outcome.exit_code == 0, outcome.output
    np.testing.assert_array_equal(np.load(paths[2]), a @ b)


@pytest.mark.xdist_group("cluster")
def test_same_bits_when_a_worker_is_killed(client):
    random = da.random.default_rng(0)
    a, b = (random.standard_normal((400, 400), chunks=80, dtype=np.float32) for _ in range(2))
    lazy = anymul.matmul(a, b, epilogue=scaled(numbers(400), scale=0.5))
    victim = min(client.run(os.getpid).values())

    class Assassin(SchedulerPlugin):
        finished = 0

        def transition(self, key, start, finish, *arguments, **details):
            if finish == "memory" and str(key[0]).startswith("sum-"):
                self.finished += 1
                if self.finished == 70:
                    os.kill(victim, signal.SIGKILL)

    client.cluster.scheduler.add_plugin(Assassin())
    np.testing.assert_array_equal(client.compute(lazy).result(timeout=120), lazy.compute(scheduler="threads"))
    assert victim not in client.run(os.getpid).values()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_cupy_blocks_stay_on_the_gpu(dtype):
    cupy = pytest.importorskip("cupy")
    a, b = numbers(300, 500, dtype=dtype), numbers(500, 200, dtype=dtype)
    left, right = (da.from_array(cupy.asarray(x), chunks=128, asarray=False) for x in (a, b))
    result = anymul.matmul(left, right).compute()
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(result.get(), a @ b, strict=True)
