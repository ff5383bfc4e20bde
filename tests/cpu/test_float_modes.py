"""A caller's rounding mode, flush-to-zero and denormals-are-zero change no exact result and no binary."""

import contextlib
import ctypes
import inspect
import math
import platform
import sys

import numpy as np
import pytest

import anymul

from .conftest import on, run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"),
    reason="it knows two layouts of fenv_t",
)
# The word of fenv_t that holds FPCR or MXCSR, and each mode's bits in it.
if platform.machine() == "aarch64":
    WORD, MODES = 0, {"down": 2 << 22, "up": 1 << 22, "towards zero": 3 << 22, "flushing": 1 << 24}
else:
    WORD, MODES = 7, {"down": 0x2000, "up": 0x4000, "towards zero": 0x6000, "flushing": 0x8040}


@contextlib.contextmanager
def float_mode(bits):
    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:WORD], saved[WORD] | bits, *saved[WORD + 1 :]))
    try:
        yield
        now = (ctypes.c_uint32 * 8)()
        libm.fegetenv(now)
        assert now[WORD] & (MODES["towards zero"] | MODES["flushing"]) == bits, (
            "the caller's mode was changed"
        )
    finally:
        libm.fesetenv(saved)


@on(None, "baseline")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kernel", "shape"), [("modular", (20, 37, 50)), ("modular_direct", (2, 5, 9000))])
def test_modular_products_are_exact(device, mode, kernel, shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    for modulus in (251, 256, 2**31 - 1, 2**63 - 25):
        random = rng.integers(-(2**63), 2**63, (m, k)), rng.integers(modulus, size=(k, n))
        for a, b in (random, (np.full((m, k), 2**63 - 1), np.full((k, n), modulus - 1))):
            with float_mode(MODES[mode]):
                result = anymul.matmul(a, b, modulus=modulus, kernel=kernel, device=device)
            assert result.tolist() == (a.astype(object) @ b.astype(object) % modulus).tolist(), modulus


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "complex64"])
def test_other_exact_products_are_exact(mode, dtype):
    low, high = (-(2**63), 2**63) if dtype[0] in "iu" else (0, 2)
    a, b = np.random.default_rng(0).integers(low, high, (2, 70, 70)).astype(dtype)
    a = a * np.float16(2**-24) if dtype == "float16" else a  # subnormal, but not in float32
    with float_mode(MODES[mode]):
        result = anymul.matmul(a, b)
    assert np.array_equal(result, a @ b)


@on(None, "baseline")
@pytest.mark.parametrize("mode", ["down", "up"])
@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_functions_keep_their_accuracy(device, mode, name):
    values = np.geomspace(1e-20, 30, 500) * [[1], [-1]]
    function = anymul.epilogue(lambda product: getattr(anymul.ops, name)(product))()
    with float_mode(MODES[mode]):
        result = anymul.matmul(np.eye(2), values, epilogue=function, device=device)
    np.testing.assert_allclose(result, np.vectorize(getattr(math, name))(values), rtol=2e-15)


COMPILING = """
import contextlib, ctypes, hashlib, re, sys, numpy, ml_dtypes, llvmlite.binding, llvmlite.ir
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[2], True  # so that Python folds constants now
WORD, MODES = {word}, {modes}
{float_mode}
with float_mode(int(sys.argv[1])):
    import anymul
    from anymul import ops
    functions = anymul.epilogue(lambda x: ops.exp(x) + ops.log(x) + ops.tanh(x) + ops.erf(x))
    for dtype in ("float32", "float64"):
        a = numpy.ones((2, 2), dtype)
        source = anymul.plan(a, a, epilogue=functions(), kernel="outer").source()
        print(hashlib.sha256(re.sub(r"anymul_\\w+", "", source).encode()).hexdigest())
"""


def test_binaries_do_not_depend_on_the_mode(tmp_path):
    script = COMPILING.format(word=WORD, modes=MODES, float_mode=inspect.getsource(float_mode))

    def digests(bits):
        return run_python(script, str(bits), tmp_path, ANYMUL_CACHE_DIR=str(tmp_path / str(bits)))

    assert digests(0) == digests(MODES["down"] | MODES["flushing"]) == digests(MODES["up"])


def test_workers_take_their_callers_mode():
    a = np.full((200, 200), 2.0**-70, np.float32)
    assert anymul.matmul(a, a).all()
    with float_mode(MODES["flushing"]):
        flushed = anymul.matmul(a, a)
    assert not flushed.any()


def test_a_subnormal_constant_survives_a_compile_while_flushing():
    a, tiny = np.zeros((3, 3), np.float32), 2.0**-140
    shifted = anymul.epilogue(lambda product: product + tiny)()
    with float_mode(MODES["flushing"]):
        anymul.matmul(a, a, epilogue=shifted)
    assert (anymul.matmul(a, a, epilogue=shifted) == tiny).all()
