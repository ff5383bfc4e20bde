"""The cost models, replayed against timings of an H100."""

from statistics import geometric_mean

import pytest

from anymul.backends import cuda
from anymul.backends.base import Unsupported
from anymul.backends.cuda.kernels.portable import costs as portable_costs
from anymul.dispatch import panels
from anymul.dispatch.selection import choose
from tools.costs import timings
from tools.costs.scores import score

from .products import shaped

H100 = cuda.target("sm_90")


@pytest.fixture(scope="module")
def races():
    return timings.read(timings.H100, H100)


def test_choices_among_the_defaults_are_near_the_fastest_and_estimates_are_real_seconds(races):
    error, share, worst_share = score(races, [race.estimates() for race in races])
    assert error <= 0.08 and share >= 0.96 and worst_share >= 0.6


def test_so_are_those_among_the_tuners_configs():
    races = timings.read(timings.H100.with_name("h100_tuner.csv"), H100)
    error, share, worst_share = score(races, [race.estimates() for race in races])
    assert error <= 0.15 and share >= 0.93 and worst_share >= 0.7


def test_the_choice_for_a_class_is_near_the_fastest_for_its_member(races):
    shares = []
    for race in races[::8]:
        seconds = {(kernel, config): measured for kernel, config, measured in race.timings}
        if chosen := seconds.get(choose(race.problem, H100)[:2]):
            shares.append(min(seconds.values()) / chosen)
    assert len(shares) >= len(races) // 16 and geometric_mean(shares) >= 0.93


def test_later_tritons_multiply_float64_more_slowly(monkeypatch):
    kernel, config, _ = choose(problem := shaped("float64", 4096, 4096, 4096), H100, "portable")
    seconds = []
    for version in ("3.6.0", "3.7.0"):
        monkeypatch.setattr(portable_costs, "triton_version", lambda version=version: version)
        seconds.append(kernel.estimate(problem, config))
    assert seconds[1] > 1.3 * seconds[0]


@pytest.mark.parametrize(
    ("problem", "kernel", "wanted"),
    [
        (shaped("bfloat16", 8192, 8192, 8192), "hopper", {"rows": 128, "columns": 192, "splits": 1}),
        (shaped("bfloat16", 5000, 5000, 5000), "hopper", {"cluster": 2}),
        (shaped("float32", 4096, 4096, 4096), "hopper", {"recipe": "pairs", "triples": True}),
        (shaped("float32", 85, 7681, 2561), "unaligned", {"recipe": "inline"}),
        (shaped("float32", 4096, 4096, 4096, precision="native"), "portable", {"recipe": "native"}),
        (shaped("float32", 2**22, 3, 3), "streaming", {}),
        (shaped("int8", 768, 1280, 4228, "tn"), "hopper", {}),
        (shaped("complex64", 648, 96, 600, "tt"), "hopper", {}),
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
    problem = shaped("float16", 3000, 7040, 20032)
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
