"""One random case of each function beyond the plain product. Each raises if the contract is broken."""

import itertools
import math
from functools import partial

import numpy as np
from contractions import drawn
from quantized import weights

import anymul
from anymul import accuracy
from anymul.accuracy import Reference, distances
from anymul.accuracy.grouped import GroupedReference
from anymul.core import dtypes

from .drawing import Dask, Immutable

METRICS = ("euclidean",) * 4 + ("sqeuclidean", "cosine", "cityblock", "chebyshev", "hamming", "inner")
_DIRECT_WORK = 2**19  # terms, each of which a reference holds in a long double


def _operands(case, dtype, m, n, k, batch=()):
    """Return two operands of one of the contract's families, and whether their product must be exact."""
    family = case.family(accuracy.families(dtype))
    pair = accuracy.operands(family, dtype, m, n, k, batch, case.seed, mirrored=case.seed % 2 == 1)
    return *pair, accuracy.is_exact(family, dtype)


def _judge(case, a, b, result, exactly=False, dtype=None):
    lines = None if result.size * a.shape[-1] < 2**18 else 24
    verdict = Reference(a, b, dtype, lines=lines).judge(result, case.target.native(a, b), exactly)
    assert verdict.passed, verdict


def _factors(case, count, target):
    """Draw `count` lengths whose product is near `target`."""
    lengths = case.rng.dirichlet(np.full(count, 2)) if count else []
    return [max(1, round(target**share)) for share in lengths]


def contraction(case):
    """A product whose batch, M, N and K each span any number of axes, in any order."""
    dtype, letters = case.dtype(), iter("abcdefghijklmnop")
    batch, m, n, k = ([next(letters) for _ in range(case.kind.integers(most))] for most in (2, 4, 4, 4))
    lengths = {}
    for group, size in zip((batch, m, n, k), case.sizes(4, 2**23), strict=True):
        lengths |= zip(group, _factors(case, len(group), size), strict=True)
    case.note(lengths)
    count, *sides = (math.prod(lengths[x] for x in group) for group in (batch, m, n, k))
    a, b, exactly = _operands(case, dtype, *sides, (count,))
    stacks = (batch + m + k, batch + k + n, batch + m + n)
    left, right, output = (case.kind.permutation(term).tolist() for term in stacks)
    hosts = [
        case.laid_out(x.reshape([lengths[i] for i in stack]).transpose([*map(stack.index, term)]))
        for x, stack, term in zip((a, b), stacks, (left, right), strict=False)
    ]
    if case.sometimes("tensordot", 0.5) and not batch:
        output = [x for x in left + right if x not in k]
        function = partial(anymul.tensordot, axes=([*map(left.index, k)], [*map(right.index, k)]))
    else:
        function = partial(anymul.einsum, case.note("{},{}->{}".format(*map("".join, (left, right, output)))))
    product = dtypes.promote(dtype, dtype)
    result = case.result(function, hosts, tuple(lengths[x] for x in output), product)
    result = result.transpose([*map(output.index, stacks[2])]).reshape(count, *sides[:2])
    _judge(case, a, b, result, exactly)


def interleaved(case):
    """Products whose batch is the contiguous axis of one operand or both, and the sum of such a stack."""
    text = case.one_of(["ikb,kjb->ijb", "ikb,bkj->bij", "ikb,kb->ib", "kb,kb->b", "bk,kb->", "kb,kj->jb"])
    (b, i, j, k), dtype = case.sizes(4, 2**25, 20_000, scales=False), case.dtype()
    lengths = {"b": 1 + b * i * j // 25 % 50_000, "i": 1 + i % 5, "j": 1 + j % 5, "k": 1 + k % 200}
    terms = text.partition("->")[0].split(",")
    hosts = [_whole_numbers(case, [lengths[x] for x in term], dtype) for term in terms]
    result = case.call(partial(anymul.einsum, text), *hosts)
    expected = np.einsum(
        text, *hosts, dtype=dtype.accumulator.numpy if dtype.kind == "f" else None, casting="unsafe"
    )
    np.testing.assert_array_equal(result, expected.astype(dtypes.promote(dtype, dtype).numpy), strict=True)


def subscripts(case):
    """Any subscripts, on operands of mixed dtypes whose sums are exact."""
    text, shapes = drawn.any_subscripts(case.kind)
    native = [x for x in case.target.dtypes if x not in dtypes.EXTENDED and x is not dtypes.float16]
    kinds = [case.one_of(native)] * len(shapes)
    if case.sometimes("mixed") and case.target.name in ("numpy", "cupy", "dask"):
        kinds[0] = case.one_of(
            [x for x in native if x.kind in (kinds[0].kind, "b", "f" * (kinds[0].kind != "u"))]
        )
    scale = {n: n + int(case.rng.integers(3)) * 4 * (n > 1) for n in range(6)}
    shapes = case.note((text, [tuple(scale[n] for n in shape) for shape in shapes]))[1]
    hosts = [
        drawn.strided(case.rng, shape, dtype.numpy, case.target.negative_strides)
        for shape, dtype in zip(shapes, kinds, strict=True)
    ]
    expected = np.asarray(np.einsum(text, *hosts))
    result = case.call(partial(anymul.einsum, text), *hosts)
    np.testing.assert_array_equal(result, expected, strict=True)


_STATEMENTS = {
    "a @ b": (2, 2),
    "a @ b.swapaxes(-1, -1)[..., 0]": (3, 2),
    "xp.matmul(a, b)": (4, 3),
    "a.dot(b)": (2, 2),
    "xp.dot(a, b)": (3, 3),
    "a.T @ a": (2, 2),
    "xp.tensordot(a, b, (-1, -2))": (3, 3),
    "xp.tensordot(b, a, ([-2], [-1]))": (4, 2),
    "xp.einsum('...ij,...jk->...ki', a, b)": (3, 3),
    "xp.einsum('ij,jk->k', a, b)": (2, 2),
    "xp.einsum('xij,jk->kxi', a, b, optimize=True)": (3, 2),
    "xp.einsum('ij,jk,lk', a, b, b[:3])": (2, 2),
    "xp.einsum('ij,ij->j', a, a)": (2, 2),
}


def _whole_numbers(case, shape, dtype):
    """Draw values so sparse and small that they are summed exactly, in whatever type they are promoted to."""
    values = drawn.values(case.rng, shape, dtype.numpy) * (case.rng.random(shape) < 0.3)
    return values % 3 if dtype.kind == "u" else values


def accelerated(case):
    """A statement of NumPy's or CuPy's under `accelerate()`, on data whose sums are exact."""
    library, text = case.target.name, case.one_of([*_STATEMENTS])
    native = [x for x in case.target.dtypes if x not in dtypes.EXTENDED]
    first = case.one_of(native)
    second = case.one_of(native) if case.sometimes("mixed") else first
    (m, n, k), batch = case.sizes(3, 2**18, 400, scales=False), tuple(case.rng.integers(1, 4, 2).tolist())
    shapes = [(*batch, *x)[-rank:] for x, rank in zip(((m, k), (k, n)), _STATEMENTS[text], strict=True)]
    hosts = [case.laid_out(_whole_numbers(case, x, y)) for x, y in zip(shapes, (first, second), strict=True)]

    def statement(a, b, xp=library):
        return eval(text, {"xp": __import__(xp), "a": a, "b": b})

    expected = case.call(statement, *hosts)
    with anymul.accelerate(library):
        result = case.call(statement, *hosts)
    if library == "cupy":  # whose own integer products can pass through floats
        expected = statement(*hosts, "numpy").astype(expected.dtype)
    np.testing.assert_array_equal(result, expected, strict=True)


def _points(case, m, n, d):
    """Return a metric, points for it, and the dtype of its distances."""
    metric = case.one_of((*METRICS, "bit_hamming"))
    dtype = case.one_of([dtypes.uint8, dtypes.int8]) if metric == "bit_hamming" else case.dtype("biuf")
    x, y = distances.points(case.family([*distances.FAMILIES]), dtype.numpy, m, n, d, case.seed)
    if metric == "bit_hamming":
        return metric, x, y, dtypes.int32
    is_single = dtype.itemsize < 8 if dtype.kind == "f" else case.target.name in ("torch", "cuda")
    return metric, x, y, dtypes.float32 if is_single else dtypes.float64


def _rows(case, result, terms):
    """Draw as many of a result's rows as a direct formula can check. Each element has so many terms."""
    count = result.shape[-2]
    return np.union1d(
        case.rng.permutation(count)[: _DIRECT_WORK * count // (result.size * terms)], [count - 1]
    )


def cdist(case):
    batch, (m, n, d) = case.batch(), case.sizes(3, _DIRECT_WORK // 4)
    count = math.prod(batch)
    metric, x, y, dtype = _points(case, count * m, count * n, d)
    x, y = (case.laid_out(case.broadcast(each.reshape(*batch, -1, d))) for each in (x, y))
    if case.sometimes("against itself") and m * m <= 2**21:
        y = x
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), m, y.shape[-2])
    result = case.result(partial(anymul.cdist, metric=metric), (x, y), shape, dtype)
    rows = _rows(case, result, d)
    assert not (fault := distances.cdist_fault(result[..., rows, :], x[..., rows, :], y, metric)), fault
    if y is x and not isinstance(case.target, Immutable):
        assert np.array_equal(result, result.mT, equal_nan=True), "not symmetric"


def nearest(case):
    m, n, d = case.sizes(3, _DIRECT_WORK, 20_000)
    metric, x, y, dtype = _points(case, m, n, d)
    k = case.note(min(n, case.one_of([1, 1, 2, 10, 33, 200, 1500])))
    found, indices = case.call(partial(anymul.nearest, k=k, metric=metric), *map(case.laid_out, (x, y)))
    assert (found.shape, found.dtype, indices.shape) == ((m, k), dtype.numpy, (m, k)), found.dtype
    rows = _rows(case, found, n * d // k)
    assert not (fault := distances.nearest_fault(found[rows], indices[rows], x[rows], y, metric)), fault


def semiring(case):
    name = case.one_of(["min_plus", "max_plus", "max_min", "log"])
    dtype = case.dtype({"log": "f", "max_min": "biuf"}.get(name, "iuf"))
    dtype = dtypes.bfloat16 if dtype in dtypes.FP8 else dtype
    batch, (m, n, k) = case.batch(), case.sizes(3, _DIRECT_WORK // 4)
    a, b, _ = _operands(case, dtype, m, n, k, batch)
    if dtype.kind == "f" and case.rng.random() < 0.3:
        for x in (a, b):
            x[case.rng.random(x.shape) < 0.5] = np.inf if name == "min_plus" else -np.inf
    a, b = (case.laid_out(case.broadcast(x)) for x in (a, b))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    result = case.result(partial(anymul.matmul, semiring=name), (a, b), shape, dtype)
    rows = _rows(case, result, k)
    assert not (fault := distances.semiring_fault(result[..., rows, :], a[..., rows, :], b, name)), fault


def _weight(case, n, k, dtype):
    weight = weights.weight(case.one_of(weights.FORMATS), n, k, dtype.numpy)
    return weight.with_dtype(dtype.numpy) if case.sometimes("with_dtype", 0.8) else weight


def _floats(case):
    return case.one_of([x for x in (dtypes.float32, *dtypes.HALVES) if x in case.target.dtypes])


def quantised(case):
    dtype, batch, (m, n, k) = _floats(case), case.batch(), case.sizes(3)
    weight = _weight(case, n, k, dtype)
    n, k = weight.shape
    x = case.laid_out(_operands(case, dtype, m, 1, k, batch)[0])
    exact = dtypes.promote(dtype, dtypes.parse(weight.dtype))
    result = case.result(
        lambda x, out=None: anymul.linear(
            x, weight if isinstance(case.target, Immutable) else weight.to(x), out=out
        ),
        (x,),
        (*batch, m, n),
        dtype if dtype in dtypes.HALVES else exact,
    )
    _judge(case, x.astype(exact.numpy), weight.dequantize(exact.numpy).T, result)


def grouped(case):
    dtype, (groups, rows, n, k) = case.dtype(), case.sizes(4, 2**24, 3000)
    groups = min(groups, max(1, 2**19 // (n * k)))
    a, b, exactly = _operands(case, dtype, rows, n, k)
    b = b[:, (np.arange(groups)[:, None] + np.arange(n)) % n].swapaxes(0, 1)
    shares = case.rng.dirichlet(np.full(groups + 1, case.rng.choice([0.1, 4])))
    offsets = case.rng.multinomial(rows, shares).cumsum()[case.seed % 2 :][:groups]
    hosts = [case.laid_out(a), case.laid_out(b), offsets.astype(case.one_of(["int32", "int64"]))]
    product = dtypes.promote(dtype, dtype)
    result = case.result(anymul.grouped_matmul, hosts, (rows, n), product)
    verdict = GroupedReference("m", a, b, offsets, product, 24).judge(result, case.target.native, exactly)
    assert verdict.passed, verdict


def invariant(case):
    """Some rows of a batch-invariant product, again alone and in another layout."""
    m, n, k = case.sizes(3, 2**23)
    if case.sometimes("quantised"):
        dtype = _floats(case)
        weight = _weight(case, n, k, dtype).with_dtype(dtype.numpy)
        a, b, exactly = _operands(case, dtype, m, 1, weight.shape[1])[0], weight.dequantize().T, False

        def product(a, _):
            return anymul.linear(a, weight.to(a), batch_invariant=True)
    else:
        a, b, exactly = _operands(case, case.dtype("fc"), m, n, k)
        product = partial(anymul.matmul, batch_invariant=True)
    whole = case.call(product, case.laid_out(a), case.laid_out(b))
    _judge(case, a, b, whole, exactly)
    rows = case.note(case.rng.integers(m, size=case.rng.choice([1, 1, 2, 7, 40])))
    alone = case.call(product, case.laid_out(a[rows]), case.laid_out(b))
    is_number = alone == alone
    assert np.array_equal(is_number, whole[rows] == whole[rows]), "the NaNs differ"
    assert alone[is_number].tobytes() == whole[rows][is_number].tobytes(), "the bits differ"


def product(case):
    """The plain product, for the libraries that the conformance suite has no target for."""
    dtype, batch, (m, n, k) = case.dtype(), case.batch(), case.sizes(3)
    a, b, exactly = _operands(case, dtype, m, n, k, batch)
    a, b = case.broadcast(a), case.broadcast(b)
    if case.sometimes("transposes", 0.5):
        result = case.call(lambda a, b: anymul.matmul(a.swapaxes(-1, -2), b.swapaxes(-1, -2)), a.mT, b.mT)
    else:
        result = case.call(anymul.matmul, a, b)
    _judge(case, a, b, result, exactly)


def functions_for(target):
    """Return the functions that the target has."""
    found = [contraction, interleaved, subscripts, cdist, nearest, semiring, quantised, grouped]
    has_invariance = target.kind != "opencl" and not (
        isinstance(target, Dask) or getattr(target, "jitted", False)
    )
    more = {
        invariant: has_invariance,
        accelerated: target.name in ("numpy", "cupy"),
        product: isinstance(target, Immutable),
    }
    return [*found, *itertools.compress(more, more.values())]
