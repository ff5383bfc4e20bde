"""`accelerate()` for CuPy: on a GPU, and on a stand-in that keeps its arrays in the host's memory."""

import contextlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.api.acceleration import Acceleration
from anymul.api.profile import Profile


class Base:
    """As in CuPy, the products are methods of a base of `ndarray`."""

    __module__ = "cupy"
    device = type("Device", (contextlib.nullcontext,), {"id": 0})()

    def __init__(self, shape, dtype, memory=None, strides=None):
        self.host = np.ndarray(shape, dtype, memory, strides=strides)

    def __getattr__(self, name):
        value = getattr(self.host, name)
        return lifted(value) if callable(value) else wrapped(value)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=0)

    def get(self):
        return self.host

    def __getitem__(self, index):
        return wrapped(self.host[index])

    def __matmul__(self, other):
        return lifted(np.matmul)(self, other)

    def dot(self, other, out=None):
        return lifted(np.dot)(self, other, out)


def wrapped(value):
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = sys.modules["cupy"].ndarray((), int)
    array.host = np.asarray(value)
    return array


def lifted(function):
    def plain(value):
        return value.host if isinstance(value, Base) else value

    return lambda *given, **named: wrapped(
        function(*map(plain, given), **{name: plain(value) for name, value in named.items()})
    )


def stand_in():
    cupy, core = ModuleType("cupy"), ModuleType("cupy._core")
    for name in ("asarray", "matmul", "tensordot", "einsum", "may_share_memory", "empty_like"):
        setattr(cupy, name, lifted(getattr(np, name)))
    cupy.ndarray, cupy.dot = type("ndarray", (Base,), {"__module__": "cupy"}), lambda a, *rest: a.dot(*rest)
    cupy.linalg = SimpleNamespace(matmul=cupy.matmul, tensordot=cupy.tensordot)
    stream = SimpleNamespace(ptr=None, is_capturing=lambda: False, synchronize=lambda: None)
    cupy.cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0, is_hip=False),
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
        get_current_stream=lambda index=0: stream,
        alloc=bytearray,
    )
    types = {f"COMPUTE_TYPE_{name}": name for name in ("DEFAULT", "PEDANTIC", "FP32", "TF32")}
    chosen = {}
    core._routines_linalg = SimpleNamespace(
        get_compute_type=lambda dtype: chosen.get(np.dtype(dtype), "DEFAULT"),
        set_compute_type=lambda dtype, name: chosen.update({np.dtype(dtype): name}),
        **types,
    )
    cupy._core = core
    return {"cupy": cupy, "cupy._core": core}


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch, thresholds):
    if request.param == "cuda":
        yield pytest.importorskip("cupy")
        return
    ours = ("anymul.arrays.cupy", "anymul.hooks.cupy")
    for name, module in stand_in().items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in ours:
        monkeypatch.delitem(sys.modules, name, raising=False)
    cpu = backends.find("cpu")
    monkeypatch.setattr(backends, "find", lambda name: cpu)
    yield sys.modules["cupy"]
    for name in ours:
        sys.modules.pop(name, None)


@pytest.fixture
def a(cupy):
    return cupy.asarray(np.random.default_rng(0).integers(-3, 4, (256, 256)).astype("float32"))


def outcome(cupy, a, text):
    try:
        x = eval(text, {"cupy": cupy, "a": a, "cube": a.reshape(16, 64, 64)})
    except (ValueError, TypeError) as error:
        return type(error), str(error)
    return type(x), x.dtype, x.shape, x.get().tolist()


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a @ a", 1),
        ("cupy.matmul(a, a, out=cupy.empty_like(a))", 1),
        ("cupy.dot(a, a)", 1),
        ("a.dot(a, out=cupy.empty_like(a))", 1),
        ("cupy.tensordot(a, a, 1)", 1),
        ("cupy.einsum('ij,jk', a, a)", 1),
        ("a[:6, :6] @ a[:6, :6]", 0),
        ("a.astype('float64') @ a.T.copy().astype('float64')", 0),
        ("a @ cube", 0),
        ("a.dot(a, a[:5])", 0),
        ("cupy.matmul(a, a, dtype='float64')", 0),
        ("cupy.tensordot(a, cube, 1)", 0),
        ("cupy.einsum('ij,ij->ij', a, a)", 0),
    ],
)
def test_results_and_errors_are_cupys(cupy, a, taken, text, count):
    expected = outcome(cupy, a, text)
    with anymul.accelerate("cupy"):
        assert outcome(cupy, a, text) == expected
    assert len(taken) == count


def test_everything_is_given_back(cupy, a, taken):
    before = cupy.matmul, cupy.linalg.matmul, cupy.tensordot, cupy.einsum, set(vars(cupy.ndarray))
    with anymul.accelerate("cupy"):
        imported = cupy.matmul
    assert (cupy.matmul, cupy.linalg.matmul, cupy.tensordot, cupy.einsum, set(vars(cupy.ndarray))) == before
    assert (imported(a, a).get() == (a @ a).get()).all()
    assert not taken


def test_the_library_kernel_and_tf32_stay_with_cupy(cupy, a, taken):
    linalg = cupy._core._routines_linalg
    before = linalg.get_compute_type(np.float32)
    with anymul.accelerate("cupy"):
        anymul.matmul(a, a, kernel="library")
        linalg.set_compute_type(np.float32, linalg.COMPUTE_TYPE_TF32)
        try:
            a @ a
        finally:
            linalg.set_compute_type(np.float32, before)
    assert not taken


def test_a_profile_counts_each_product_once(cupy, a):
    profile, small = Profile(), a[:6, :6]
    with Acceleration(["cupy"], profile):
        a @ a, cupy.dot(small, small), cupy.einsum("ij,jk", small, small)
    assert profile.calls == {
        ("anymul", "cupy.matmul float32[256,256] float32[256,256]"): 1,
        ("CuPy", "cupy.dot float32[6,6] float32[6,6]"): 1,
        ("CuPy", "cupy.einsum 'ij,jk' float32[6,6] float32[6,6]"): 1,
    }


@pytest.mark.gpu
def test_cupys_own_functions_are_reached(thresholds, taken):
    cupy = pytest.importorskip("cupy")
    host = np.random.default_rng(0).integers(-3, 4, (256, 256)).astype("float32")
    a = cupy.asarray(host)
    with anymul.accelerate("cupy"), cupy.cuda.Stream():
        assert (cupy.linalg.matrix_power(a, 3).get() == host @ host @ host).all()
        assert (np.matmul(a, a).get() == host @ host).all()
    assert len(taken) == 3


def test_a_small_contraction_reaches_no_handler(cupy, a, thresholds, monkeypatch):
    monkeypatch.setattr("anymul.hooks.routing.outside_dynamo", lambda *_, **__: pytest.fail("it was handled"))
    small = a[:6, :6]
    with anymul.accelerate("cupy"):
        results = cupy.einsum("ij,jk", small, small), cupy.tensordot(small, small, 1)
    for result in results:
        np.testing.assert_allclose(result.get(), small.get() @ small.get(), atol=1e-4)
