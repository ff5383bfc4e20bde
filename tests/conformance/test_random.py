"""Random shapes, strides, dtypes and data. `--cases` says how many on each back end."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from anymul import accuracy
from anymul.core import dtypes
from anymul.core.problem import dense

from . import cases
from .targets import BACK_ENDS, CUPY, TORCH, on

# Sizes just around a multiple of a tile are the ones that find faults.
SIZES = st.one_of(
    st.integers(1, 20),
    st.builds(lambda tile, off: tile + off, st.sampled_from([16, 32, 64, 128, 256]), st.integers(-1, 1)),
    st.integers(1, 300),
)
LAYOUTS = [cases.row_major, cases.column_major, cases.shifted, cases.stepped]


@on(*BACK_ENDS, TORCH, CUPY)
def test_random_products(target, pytestconfig):
    layouts = st.sampled_from(LAYOUTS + [cases.backward] * target.negative_strides)

    @settings(
        max_examples=pytestconfig.getoption("cases") or {"cpu": 50, "opencl": 20, "cuda": 8}[target.kind]
    )
    @given(
        st.data(),
        st.sampled_from(target.dtypes),
        SIZES,
        SIZES,
        SIZES,
        st.lists(st.integers(1, 3), max_size=2),
    )
    def check(data, dtype, m, n, k, batch):
        family = data.draw(st.sampled_from(accuracy.families(dtype)))
        pair = accuracy.operands(family, dtype, m, n, k, tuple(batch), mirrored=data.draw(st.booleans()))
        cuts = st.tuples(*[st.sampled_from([slice(None), slice(1)])] * len(batch))
        a, b = (cases.laid_out(x[data.draw(cuts)], data.draw(layouts)) for x in pair)
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
        view = data.draw(layouts)(dense(dtypes.promote(dtype, dtype), shape))
        target.check(a, b, view=view, exactly=accuracy.is_exact(family, dtype))

    check()
