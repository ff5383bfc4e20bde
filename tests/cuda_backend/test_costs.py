"""The tiled kernels' cost model, replayed against timings of an H100.

They are of the most promising configs for a seeded sample of shapes, by graph replay with cold operands.
"""

import csv
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from statistics import geometric_mean, median

import pytest

from anymul.backends import cuda
from anymul.backends.base import Unsupported
from anymul.dispatch import panels
from anymul.dispatch.selection import choose

from .products import shaped

H100 = cuda.target("sm_90")


@pytest.fixture(scope="module")
def races():
    """For each shape, the estimated and the measured seconds of each config."""
    found = defaultdict(list)
    with Path(__file__).with_name("h100_timings.csv").open() as file:
        for row in csv.DictReader(file):
            problem = shaped(row.pop("dtype"), *(int(row.pop(size)) for size in "mnk"), row.pop("layout"))
            kernel, seconds = H100.kernel(row.pop("kernel")), float(row.pop("microseconds")) / 1e6
            names = [field.name for field in fields(kernel.config_type)][1:]
            config = kernel.config_type(row["recipe"], **{name: int(row[name]) for name in names})
            found[problem].append((kernel.estimate(problem, config), seconds))
    return list(found.values())


def test_the_choice_is_near_the_fastest(races):
    shares = [min(measured for _, measured in race) / min(race)[1] for race in races]
    assert geometric_mean(shares) >= 0.93
    assert min(shares) >= 0.7


def test_estimates_are_real_seconds(races):
    ratios = [estimated / measured for race in races for estimated, measured in race]
    assert median(max(ratio, 1 / ratio) for ratio in ratios) <= 1.15


@pytest.mark.parametrize(
    ("problem", "kernel", "wanted"),
    [
        (shaped("bfloat16", 8192, 8192, 8192), "hopper", {"rows": 128, "columns": 256, "splits": 1}),
        (shaped("float32", 4096, 4096, 4096), "hopper", {"recipe": "pairs", "triples": True}),
        (shaped("float32", 85, 7681, 2561), "unaligned", {"recipe": "inline"}),
        (shaped("float32", 4096, 4096, 4096, precision="native"), "portable", {"recipe": "native"}),
        (shaped("float32", 2**22, 3, 3), "streaming", {}),
        (shaped("float64", 1024, 1024, 1024), "hopper", {"recipe": "native"}),
        (shaped("complex128", 1103, 197, 669, "tn"), "hopper", {}),
        (shaped("float64", 8192, 8192, 8192), "residues", {}),
    ],
    ids=str,
)
def test_clear_cases(problem, kernel, wanted):
    chosen, config, _ = choose(problem, H100)
    assert chosen.name == kernel
    assert {name: getattr(config, name) for name in wanted} == wanted


def test_a_product_whose_last_wave_is_split_is_never_cut_into_panels():
    """A panel's last wave may have more parts than fit in the scratch memory, and gives other bits."""
    problem = shaped("float16", 3000, 7000, 20000)
    kernel, config, _ = choose(problem, H100)
    assert (
        config.tail
        and panels.panel_shape(problem, kernel, config, kernel.scratch(problem, config) - 1) is None
    )
    assert not choose(problem, H100, copied=True).config.order.last_wave


def test_host_arrays_do_not_stream_through_the_unaligned_kernel():
    problem = shaped("float16", 262145, 127, 255, "tt")
    assert [choose(problem, H100, copied=copied).kernel.name == "unaligned" for copied in (0, 1)] == [1, 0]
    with pytest.raises(Unsupported, match="stream from the host"):
        choose(problem, H100, "unaligned", copied=True)
