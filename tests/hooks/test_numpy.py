"""`accelerate()` for NumPy, compared with NumPy alone."""

import ctypes
import os
import pickle
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import dot  # a name that was imported before

import anymul
from anymul.accuracy import exact
from anymul.api import acceleration
from anymul.arrays import numpy_private
from anymul.hooks import routing, trampolines
from anymul.hooks.trampolines import Hook, Word
from anymul.timing import wait_for_idle_threads


def draw(shape, dtype="int64", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def outcome(call):
    """Return all that a caller can see of a call: its result or error, and its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            x = call()
            seen = type(x), x.dtype.char, x.shape, repr(np.asarray(x + 0).tolist())
            seen += ([stride for stride, n in zip(x.strides, x.shape, strict=True) if n > 1],)
        except Exception as error:
            seen = type(error), str(error)
    return seen, [(each.category, str(each.message), each.filename) for each in caught]


def assert_unchanged(call):
    expected = outcome(call)
    with anymul.accelerate("numpy"):
        assert outcome(call) == expected


A, STACK, CUBE = draw((70, 70)), draw((9000, 4, 4), "float64"), draw((66, 66, 66), "float64")
HALF, DOUBLE = A.astype("float16"), A.astype("float64")
FASTER = {
    "operator": lambda: A @ A,
    "in place": lambda: A.copy().__imatmul__(A),
    "lists": lambda: np.matmul(A.tolist(), A.T.astype(">i4")),
    "axes": lambda: np.matmul(STACK.T, STACK.T, axes=[(1, 0), (1, 0), (0, 1)]),
    "stack": lambda: STACK @ STACK,
    "broadcast": lambda: STACK[:2, None] @ STACK,
    "long long": lambda: np.dot(A.astype("q"), A.astype("q")),
    "imported dot": lambda: dot(HALF, HALF),
    "method": lambda: [HALF.dot(HALF.T) for _ in range(20)][-1],
    "dot with out": lambda: np.dot(A, A, out=np.empty_like(A)),
    "dot of cubes": lambda: np.dot(CUBE[:3], CUBE[:3]),
    "mixed dot": lambda: np.dot(A.astype("int8"), A.astype("uint8")),
    "tensordot": lambda: np.tensordot(A, A, axes=(0, 1)),
    "transposing tensordot": lambda: np.tensordot(CUBE, CUBE[0, :, :4], (1, 0)),
    "einsum": lambda: np.einsum("ij,kj", DOUBLE, np.tile(DOUBLE, (2, 1))),
    "ellipsis": lambda: np.einsum("...ij, ...jk -> ...ki", STACK, STACK),
    "sublists": lambda: np.einsum(A, [0, 1], A, [1, 2]),
    "three operands": lambda: np.einsum("ij,jk,kl->il", A[:20], A, A[:, :20]),
    "matrix_power": lambda: np.linalg.matrix_power(A, 13),
    "multi_dot": lambda: np.linalg.multi_dot([A, A, A]),
    "cov": lambda: np.cov(np.hstack([HALF, -HALF])[:, ::2][:, np.r_[:32, 35:67]], ddof=0, dtype="float16"),
    "bools": lambda: np.tile(A > 2, (2, 2)) @ np.tile(A > 2, (2, 2)),
}
AS_FAST = {
    "small": lambda: A[:6, :6] @ A[:6, :6],
    "BLAS": lambda: DOUBLE @ DOUBLE,
    "BLAS dot": lambda: np.dot(DOUBLE, A),
    "vectors": lambda: A.ravel().dot(A.ravel()),
    "few matrices": lambda: STACK[:100] @ STACK[:100],
    "dot products": lambda: STACK[:, :1] @ STACK[..., :1],
    "small einsum": lambda: np.einsum("...i,...i->...", STACK, STACK),
    "small tensordot": lambda: np.tensordot(A[:6], A[:6], (1, 1)),
    "long double": lambda: np.dot(A.astype("g"), A),
    "sum": lambda: np.einsum("ijk->i", CUBE),
}


@pytest.mark.parametrize("name", FASTER)
def test_slow_products_are_taken(thresholds, taken, name):
    assert_unchanged(FASTER[name])
    assert taken


@pytest.mark.parametrize("name", AS_FAST)
def test_quick_products_never_enter_python(thresholds, monkeypatch, name):
    entered = []
    monkeypatch.setattr(routing.Router, "dtype_of", lambda *given: entered.append(given))
    assert_unchanged(AS_FAST[name])
    assert not entered


def test_numpy_keeps_the_contractions_that_it_does_well(thresholds, taken):
    with anymul.accelerate("numpy"):
        np.tensordot(CUBE, CUBE[0], 1)
        np.tensordot(CUBE, CUBE[:2], (1, 1))
        np.einsum("ijk,kl->ijl", CUBE, CUBE[0], optimize=True)
        np.einsum("ijk,ilk->ijlk", CUBE, CUBE[:, :3])
        np.einsum("ijk,jlk->ilk", CUBE, CUBE[:, :3])
    assert not taken


def test_xarray_is_reached(thresholds, taken):
    xarray = pytest.importorskip("xarray")
    a, b = xarray.DataArray(A, dims=("x", "y")), xarray.DataArray(np.tile(A, (2, 1)), dims=("z", "y"))
    assert_unchanged(lambda: (a @ b).data)
    assert taken


def read_only(array):
    array.flags.writeable = False
    return array


def into_itself(function):
    a = A.copy()
    return function(a, a, out=a)


@pytest.mark.parametrize(
    "call",
    [
        lambda: np.dot(A, A[:5]),
        lambda: np.dot(STACK[:2], STACK[:2, :1]),
        lambda: np.dot(A, A, A, A),
        lambda: np.dot(A, b=A),
        lambda: np.dot(A, A, A.copy(), out=None),
        lambda: A.dot(),
        lambda: np.dot(A, 2),
        lambda: np.dot(A, np.array(2)),
        lambda: np.dot(A[0], A[0], out=np.zeros((), int)),
        lambda: np.dot(A, A, out=np.empty_like(A).T),
        lambda: np.dot(A, A, out=np.empty((1, 70, 70), int)),
        lambda: np.dot(A, A, out=np.empty_like(DOUBLE)),
        lambda: np.dot(A, A, out=read_only(A.copy())),
        lambda: np.dot(A.astype(">i8"), A),
        lambda: np.dot(np.frombuffer(b"\0" + A.tobytes(), int, offset=1).reshape(70, 70), A),
        lambda: np.dot(A.view(np.matrix), A),
        lambda: A.view(np.matrix).dot(A),
        lambda: np.ma.masked_equal(A, 0) @ A,
        lambda: into_itself(np.dot),
        lambda: into_itself(np.matmul),
        lambda: np.tensordot(A, A, 3),
        lambda: np.tensordot(A, A),
        lambda: np.tensordot(A, A[:1], (0, 0)),
        lambda: np.tensordot(A, A, ([0, 0], [0, 1])),
        lambda: np.einsum("ij,jk->il", A, A),
        lambda: np.einsum("ijk,jk,k", A, A),
        lambda: np.einsum("i\udc80,ij", A, A),
        lambda: np.einsum("i....j,é", A, A),
        lambda: np.einsum("ij,ij", A, A),
        lambda: np.einsum("ij,ij", A, A, optimize=True),
        lambda: np.einsum("ij,jk", A, A, optimize="dp"),
        lambda: np.einsum("ij,jk", A, A, order="Q"),
        lambda: np.einsum("ij,jk", A, A, precision="full"),
        lambda: np.einsum("ij,jk", A, A, dtype="int8"),
        lambda: np.einsum("ij,jk", A, A, out=np.empty_like(DOUBLE)),
        lambda: np.einsum("ij,jk", A, A, out=read_only(A.copy())),
    ],
)
def test_unusual_calls_keep_numpys_results_and_errors(call):
    assert_unchanged(call)


@st.composite
def contractions(choose):
    lengths = {letter: choose(st.integers(1, 4)) for letter in "abcde"}
    terms = choose(st.lists(st.text("abcde", min_size=1, max_size=4), min_size=2, max_size=3))
    letters = sorted(set("".join(terms)))
    output = "".join(choose(st.lists(st.sampled_from(letters), unique=True)))
    operands = []
    for term in terms:
        order = choose(st.permutations(range(len(term))))
        array = draw([lengths[term[axis]] for axis in order], seed=len(operands))
        operands.append(array.transpose(np.argsort(order))[:: choose(st.sampled_from([1, 1, -1]))])
    return f"{','.join(terms)}->{output}", operands, choose(st.sampled_from("KKKCFA"))


@settings(max_examples=120)
@given(contractions())
def test_einsum_keeps_numpys_values_and_layout(contraction):
    subscripts, operands, order = contraction
    assert_unchanged(lambda: np.einsum(subscripts, *operands, order=order))


def with_entry(dtype, value, scale=1):
    array = draw((2, 12, 12), dtype) * np.dtype(dtype).type(scale)
    array[0, 3, 4] = value
    return array


@pytest.mark.parametrize("errors", [{}, {"all": "raise"}, {"all": "ignore"}, {"under": "warn"}], ids=str)
@pytest.mark.parametrize(
    "a",
    [
        with_entry("float16", 1, 200),
        with_entry("float16", np.inf),
        with_entry("float32", np.nan, 2.0**100),
        with_entry("float64", np.nan),
        with_entry("float32", 0, 2.0**-90),
    ],
    ids=["overflow", "infinity", "hidden overflow", "NaN", "underflow"],
)
def test_floating_point_warnings_are_numpys(a, errors):
    def signs_of_trouble(product):
        with np.errstate(**errors):
            return ~np.isfinite(product())

    # In the last, the loop runs for each of two stacks, and only the first has a flag to raise.
    for product in (lambda: a @ a, lambda: np.dot(a[0], a[0]), lambda: a[:, None] @ a[[1, 1, 1]]):
        assert_unchanged(lambda: signs_of_trouble(product))  # noqa: B023


def test_missing_values_do_not_send_a_product_back(everything, taken):
    a = with_entry("float16", np.nan)[0]
    assert np.isnan(a @ a).sum() == 23
    assert len(taken) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("name", ["operator", "in place", "broadcast", "method", "einsum", "matrix_power"])
def test_an_exception_in_a_handler_surfaces(everything, monkeypatch, name, error):
    raised = []

    def fail(*given):
        raised.append(error())
        raise raised[0]

    monkeypatch.setattr(routing.Router, "_taken", fail)
    with pytest.raises(error) as caught:
        FASTER[name]()
    assert raised == [caught.value]


def test_ctrl_c_stops_a_long_product(everything):
    a = np.broadcast_to(draw(1), (2000, 2_000_000))
    a[:40, :40] @ a[:40, :40]
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        a @ a[::-1].T
    assert (np.inner(A, A.T) == A @ A).all()


def test_anymuls_own_calls_reach_the_originals(set_environment, everything, taken):
    set_environment(ANYMUL_LIBRARY=1)
    product = anymul.matmul(DOUBLE, DOUBLE, kernel="library")
    exact.double_double(DOUBLE, DOUBLE)
    assert not taken
    assert (product == DOUBLE @ DOUBLE).all()
    assert taken


def test_threadpoolctls_limit_is_obeyed(everything, taken):
    a = draw((400, 400))
    with threadpoolctl.threadpool_limits(1):
        for product in (lambda: a @ a, lambda: np.einsum("ij,jk", a, a)):
            product()
            wait_for_idle_threads()
            everywhere, here = time.process_time(), time.thread_time()
            product()
            assert time.process_time() - everywhere < 1.2 * (time.thread_time() - here)
    assert len(taken) == 4


def test_other_threads_are_taken_too(everything, taken):
    results = []
    workers = [threading.Thread(target=lambda: results.extend([A @ A, A.dot(A)])) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(taken) == 8
    assert all((result == np.inner(A, A.T)).all() for result in results)


def test_it_is_undone_by_the_last_to_leave(taken):
    method = A.dot

    def count_taken():
        taken.clear()
        A @ A, np.dot(A, A), method(A), np.einsum("ij,jk", A, A), np.tensordot(A, A, 1)
        return len(taken)

    with pytest.raises(KeyError), anymul.accelerate("numpy"):
        plain = anymul.accelerate("numpy", "numpy")
        with anymul.accelerate("numpy"):
            assert count_taken() == 5
            assert np.dot is dot
            assert pickle.loads(pickle.dumps(np.einsum)) is np.einsum
        raise KeyError
    assert count_taken() == 5
    plain.undo()
    plain.undo()
    assert count_taken() == 0


def test_by_default_it_takes_the_imported_libraries_and_nests_with_pytorchs():
    pytest.importorskip("torch")
    with anymul.torch.accelerate():
        with anymul.accelerate() as both:
            assert {"numpy", "torch"} <= set(both.libraries) == set(acceleration._installed)
        assert list(acceleration._installed) == ["torch"]
    assert not acceleration._installed


def test_a_failure_leaves_nothing_accelerated(monkeypatch, taken):
    module = pytest.importorskip("anymul.torch.acceleration")
    monkeypatch.setattr(module, "install", lambda profile: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        anymul.accelerate("numpy", "torch")
    with pytest.raises(ValueError, match="'numpy', 'cupy', 'torch', not 'jax'"):
        anymul.accelerate("numpy", "jax")
    A @ A
    assert not taken


def test_numpys_objects_are_laid_out_as_assumed():
    array, fields = np.empty((3, 5), "float32"), numpy_private.FIELDS

    def word(address):
        return ctypes.c_size_t.from_address(address).value

    assert word(id(array) + fields.type) == id(np.ndarray)
    assert ctypes.c_int.from_address(id(array) + fields.rank).value == 2
    assert (ctypes.c_ssize_t * 2).from_address(word(id(array) + fields.shape))[:] == [3, 5]
    assert (ctypes.c_ssize_t * 2).from_address(word(id(array) + fields.strides))[:] == [20, 4]
    assert ctypes.c_int.from_address(id(array) + fields.flags).value == array.flags.num
    assert ctypes.string_at(word(id(array) + fields.dtype) + fields.kind, 3) == b"ff="
    assert ctypes.c_int.from_address(word(id(array) + fields.dtype) + fields.number).value == array.dtype.num
    slots = [numpy_private.method_slot("dot"), *map(numpy_private.vectorcall_slot, (np.dot, np.einsum))]
    before = [slot.value for slot in slots]
    with anymul.accelerate("numpy"):
        assert slots[0].value == trampolines.records()[Hook.DOT_METHOD, Word.ENTRY]
    assert [slot.value for slot in slots] == before


def test_dynamo_leaves_the_handlers_alone(everything, taken):
    torch = pytest.importorskip("torch")
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=False)
    def function(x):
        return x + 1, torch.compiler.disable(np.dot, recursive=False)(A, A)

    with warnings.catch_warnings(action="error"):
        assert (function(torch.ones(1))[1] == np.inner(A, A.T)).all()
    assert len(graphs) == len(taken) == 1
