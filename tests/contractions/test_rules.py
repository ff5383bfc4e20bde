"""What NumPy's own tests leave out: dtypes, layouts, bad input, and what is kept between calls."""

import numpy as np
import opt_einsum
import pytest
from conformance.targets import CUDA, NUMPY, OPENCL, TORCH, on

import anymul
from anymul.core import symbolic

from . import drawn


def arrays(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [drawn.values(rng, shape, dtype) for shape in shapes]


def same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    "axes", [0, 1, 2, np.int64(1), (2, 0), ([0, 2], [1, 0]), ([-1], [-3]), ([], []), np.array([[1], [1]])]
)
def test_tensordot(axes):
    a, b = arrays((4, 4, 4), (4, 4, 4))
    same(result := anymul.tensordot(a, b, axes), np.tensordot(a, b, axes))
    assert result.flags.c_contiguous


def test_tensordot_gives_an_array_for_a_scalar_and_takes_more_axes_than_there_are_letters():
    assert type(anymul.tensordot([1, 2], [3, 4], 1)) is np.ndarray
    a, b = arrays((1,) * 28 + (2, 3), (3,) + (1,) * 28 + (2,))
    same(anymul.tensordot(a, b, 1), np.tensordot(a, b, 1))


@pytest.mark.parametrize(
    ("axes", "error"),
    [
        (([0], [1]), "shape-mismatch"),
        (([0, 1], [0]), "shape-mismatch"),
        (3, "out of bounds"),
        (([0, 0], [0, 1]), "repeated"),
    ],
)
def test_tensordot_never_broadcasts_and_names_bad_axes(axes, error):
    with pytest.raises(ValueError, match=error):
        anymul.tensordot(np.ones((1, 3)), np.ones((3, 4)), axes)


def test_every_step_is_in_the_dtype_of_all_the_operands_and_of_out():
    a, wide = np.full((4, 4), 100, np.int8), np.ones((4, 4), np.int32)
    same(anymul.einsum("ij,jk,kl", a, a, wide, optimize=[(0, 1), (0, 1)]), np.einsum("ij,jk,kl", a, a, wide))
    same(anymul.einsum("ij,k->k", a, wide[0]), np.einsum("ij,k->k", a, wide[0]))
    same(anymul.einsum("ij,jk", a, a, out=wide.copy()), np.full((4, 4), 40000, np.int32))
    same(anymul.einsum("ij,jk", a, a), np.einsum("ij,jk", a, a))


@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, {"out": np.empty((2, 2), "float32")}, {"dtype": "c16", "casting": "no"}]
)
def test_a_cast_that_numpy_refuses_is_refused(options):
    with pytest.raises(TypeError, match="cannot cast from float64"):
        anymul.einsum("ij,jk", np.eye(2), np.eye(2), **options)


@on(NUMPY, TORCH, OPENCL, CUDA)
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16"])
def test_a_sum_over_one_operand_keeps_its_dtype(target, dtype):
    dtype = anymul.core.dtypes.named(dtype).numpy
    a = np.ones((1024, 2), dtype)
    same(target.get(anymul.einsum("ij->j", *target.put(a))), np.full(2, 1024).astype(dtype))


def test_zero_times_infinity_is_nan_and_a_sum_of_infinities_is_not():
    a = np.zeros((3, 2, 3, 2))
    a[0, 0, 0, 0] = np.inf
    assert np.isnan(anymul.einsum("aebf,fe->ab", a, np.zeros((2, 2)))).sum() == 1
    assert anymul.einsum("aebf->", a.astype(complex)) == complex(np.inf, 0)


def test_a_gram_matrix_is_symmetric_bit_for_bit():
    a = np.random.default_rng(0).standard_normal((70, 9, 31)).astype("complex64")
    for subscripts in ("ikl,jkl->ij", "kil,kjl->ij"):
        gram = anymul.einsum(subscripts, a, a)
        same(gram, gram.T)


def test_out_may_overlap_an_operand_or_broadcast_the_result():
    state, gate = arrays((2,) * 17, (2,) * 4)
    labels = list(range(17))
    call = [20, 21, 3, 15], state, labels, [{3: 20, 15: 21}.get(x, x) for x in labels]
    expected = np.einsum(gate, *call)
    assert anymul.einsum(gate, *call, out=state) is state
    same(state, expected)
    a, b = arrays((1, 3), (3, 2))
    same(anymul.einsum("ij,jk", a, b, out=np.empty((5, 2))), np.einsum("ij,jk", a, b, out=np.empty((5, 2))))
    with pytest.raises(ValueError, match="non-broadcastable out"):
        anymul.einsum("ij,jk", a, b, out=np.empty((1, 3)))


@on(NUMPY, OPENCL, CUDA)
def test_elementwise_products_broadcast(target):
    a, b = arrays((3, 70, 40), (40, 5, 3))
    same(
        target.get(anymul.einsum("aij,jka->akij", *target.put(a, b), order="C")),
        np.einsum("aij,jka->akij", a, b),
    )


@on(NUMPY, TORCH, OPENCL, CUDA)
def test_a_transpose_onto_itself(target):
    (host,) = arrays((70, 70))
    (a,) = target.put(host)
    same(target.get(anymul.einsum("ij->ji", a, out=a)), host.T)


def test_a_gate_keeps_its_state_in_c_order():
    state, gate = arrays((2,) * 17, (2,) * 4)
    assert anymul.einsum("xydp,abcdefghijklmnopq->abcxefghijklmnoyq", gate, state).flags.c_contiguous


@pytest.mark.parametrize(
    "optimize",
    [
        False,
        "dp",
        ("greedy", 10**6),
        ["einsum_path", (0, 1, 2, 3)],
        [(1, 2), (0,), (0, 2), (0, 1)],
        opt_einsum.BranchBound(),
    ],
)
def test_any_order_gives_the_result(optimize):
    operands = arrays((3, 4), (4, 5), (5, 6), (6, 2))
    same(anymul.einsum("ab,bc,cd,de", *operands, optimize=optimize), np.linalg.multi_dot(operands))


@pytest.mark.parametrize("optimize", ["fastest", [(0, 1)], [(0, 3), (0, 1)], [(0, 0), (0, 1)]])
def test_a_bad_order_is_refused(optimize):
    with pytest.raises(ValueError, match="einsum: "):
        anymul.einsum("ab,bc,cd", *arrays((2, 2), (2, 2), (2, 2)), optimize=optimize)


def test_the_order_follows_the_sizes():
    """Either call would make 80 GB in the other's order."""
    wide, tall = np.ones((2, 10**5)), np.ones((10**5, 2))
    assert anymul.einsum("ab,bc,cd", wide, tall, wide)[0, 0] == 2 * 10**5
    assert anymul.einsum("ab,bc,cd", tall, wide, tall)[0, 0] == 2 * 10**5


def test_arrays_that_kernels_cannot_read_and_subclasses():
    a, b = arrays((3, 4, 2), (2, 4))
    expected = np.einsum("ijk,kj->i", a, b)
    record = np.zeros(a.shape, "f8,i1")
    record["f0"] = a
    for operand in (a, a.astype(">f8"), record["f0"], a.tolist(), a.view(np.recarray)):
        np.testing.assert_array_equal(anymul.einsum("ijk,kj->i", operand, b), expected)


@pytest.mark.opencl
def test_host_arrays_are_contracted_on_another_device():
    a, b = arrays((5, 4, 3, 6), (6, 7, 4))
    same(anymul.einsum("aebf,fce->cab", a, b, device="opencl"), np.einsum("aebf,fce->cab", a, b))


@pytest.mark.parametrize("kernel", ["blocked", "dot", "small", "library"])
def test_a_forced_kernel(kernel, set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    a, b = arrays((5, 4, 3, 6), (6, 2, 4))
    same(anymul.einsum("aebf,fce->cab", a, b, kernel=kernel), np.einsum("aebf,fce->cab", a, b))


def test_new_shapes_replay_a_few_traces(monkeypatch):
    traces, trace = [], symbolic._Trace
    monkeypatch.setattr(symbolic, "_Trace", lambda: traces.append(1) or trace())
    for length in range(20, 120):
        a, b = arrays((length, 5, 7, 6), (6, length + 3, 5))
        same(anymul.einsum("ieja,ake->ijk", a, b), np.einsum("ieja,ake->ijk", a, b))
    assert 0 < len(traces) <= 8
    with pytest.raises(ValueError, match="'e' has length 4 in operand 1 and 5"):
        anymul.einsum("ieja,ake->ijk", a, b[..., :4])
