import pytest

from anymul.bench import cases, suites
from anymul.bench.cases import Case
from anymul.cli import products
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
        ("m,n,k\n1,024,512,64\n", "line 2: it has 4 fields"),
        ("m,n,k,\n1,024,512,64\n", "line 2: it has 4 fields"),
        ("m;n;k\n1.000;2;3\n", "m is '1.000'"),
        ("m,n,k,M\n1,2,3,4\n", "two columns 'm'"),
        ("dim m,n,k\n1,2,3\n", "'dim_m' is not known"),
        ("m,n,k,layuot\n1,2,3,nt\n", "'layuot' is not known"),
        ("m,n,k,b_transposed\n1,2,3,1\n", "no column 'a_transposed'"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,x\n', "unexpected end"),
        ("m,n,k\n#REF!,2,3\n", "m is '#REF!'"),
        ("m,n,k\n1.02E+03,2,3\n", "m is '1.02E"),
        ("1,2,3\n", "no column 'n'"),
        ("m,n,k\n", "lists no products"),
        pytest.param("m,n,k\n" + "1" * 200_000, "field larger", id="a long field"),
        ("m,n,k,layout\n1,2,3,x\n", "layout"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "M,n,k,Batch,Layout\n10,20,30,2,NT\n",
        "m ,n,k, batch size,layout\n10 , 20,30,2, nt \n",
        "m;n;k;batch;layout\r\n10,0;20;30;2;nt\r\n;;;;\r\n",
        "\nm\tn\tk\tbatch\tlayout\n\n10\t20\t30\t2\tnt\n",
        'Shapes, by layer\n\n"M (rows)",n,k,batch,layout,\n# the first\n10.0,20,30,2,nt,\n',
        "m   n   k   batch layout\n10  20  30  2     nt\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert from_text(tmp_path, text) == [Case(10, 20, 30, batch=2, layout="nt")]


@pytest.mark.parametrize("size", ["1024.0", '"1,024"', "1.024", "1 024", "1.024E+03", "1.0240e3"])
def test_sizes_as_spreadsheets_show_them(tmp_path, size):
    assert from_text(tmp_path, f"m,n,k\n{size},2,3\n") == [Case(1024, 2, 3)]


def select(target, dtype="float32"):
    return products.select([target], products.find_device("cpu"), dtype, "nn", None, None, "1", "full")


def test_abbreviated_dtypes():
    assert [case.dtype.name for case in select("8", "fp32,BF16") + select("8:fp16")] == [
        "float32",
        "bfloat16",
        "float16",
    ]


@pytest.mark.parametrize("target", ["1024x1024", "1024,512,64", "64X64X64", "64*64*64"])
def test_what_is_nearly_a_shape_is_told_the_form(target):
    with pytest.raises(ValueError, match="MxNxK"):
        select(target)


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
