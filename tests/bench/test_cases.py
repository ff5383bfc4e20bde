import pytest

from anymul.bench import cases, suites
from anymul.bench.cases import Case
from anymul.core import dtypes


def from_text(tmp_path, text, **fields):
    path = tmp_path / "shapes.csv"
    path.write_text(text)
    return list(cases.from_csv(path, [1, 8], **fields))


def test_shapes():
    assert cases.from_shape("64") == Case(64, 64, 64)
    assert cases.from_shape("9x7x17") == Case(m=9, n=7, k=17)
    assert cases.from_shape("100x9x7x17") == Case(9, 7, 17, batch=100)


@pytest.mark.parametrize("text", ["", "3x3", "0", "4x-1x4", "1x2x3x4x5"])
def test_bad_shapes(text):
    with pytest.raises(ValueError, match=r"shape|at least 1"):
        cases.from_shape(text)


def test_column_major_table_is_turned_around(tmp_path):
    found = from_text(tmp_path, "set,m,n,k,a_transposed,b_transposed\ntraining,50,16,70,1,0\n", layout="nn")
    assert found == [Case(m=16, n=50, k=70, layout="nt")]


def test_table_of_layers_takes_each_number_of_rows(tmp_path):
    found = from_text(tmp_path, "model,k,n\nsmall,10,30\n")
    assert found == [Case(1, 30, 10, layout="nt"), Case(8, 30, 10, layout="nt")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n\n1,2\n", "no column 'k'"),
        ("m,n,k\n1,2,3\n1,2\n", "line 3"),
        ("m,n,k\n", "lists no products"),
        pytest.param("m,n,k\n" + "1" * 200_000, "field larger", id="a long field"),
        ("m,n,k,layout\n1,2,3,x\n", "layout"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text)


def test_sample_is_seeded_and_covers_each_group():
    population = suites.suites("cuda")["random"]
    chosen = cases.sample(population, 5, seed=1)
    assert chosen == cases.sample(population, 5, seed=1) != cases.sample(population, 5, seed=2)
    assert [case.dtype for case in chosen] == [dtypes.bfloat16] * 5 + [dtypes.float32] * 5


def test_nearby_moves_only_large_sizes():
    moved = cases.nearby(Case(8, 4096, 4096), 16, seed=0)
    assert moved.m == 8 and (moved.n, moved.k) != (4096, 4096)
    assert all(size % 16 == 0 and abs(size - 4096) <= 204 for size in (moved.n, moved.k))


def test_streaming_suite_outgrows_any_cache():
    assert all(200e6 < case.nbytes < 260e6 for case in suites.suites("cuda")["streaming"])
