"""Records that version 0.1 wrote, with a config of each of its kernels. Never regenerate the files."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from anymul import backends, records
from anymul.backends.cpu.machine import L2_BYTES
from anymul.bench.cases import Case
from anymul.core import dtypes
from anymul.dispatch import selection

from .stand_ins import Config, Planted

FOLDER = Path(__file__).parent / "released_records"
CASES = [
    Case(1024, 1024, 1024),
    Case(512, 768, 256, dtype=dtypes.bfloat16, layout="nt"),
    Case(301, 303, 305, dtype=dtypes.int32, layout="tn"),
    Case(1, 2048, 2048, layout="nt"),
    Case(4, 2048, 2048),
    Case(3, 3, 3, batch=100_000),
    Case(4096, 4096, 4096, dtype=dtypes.float64),
    Case(256, 256, 256, dtype=dtypes.int64, modulus=2**31 - 1),
    Case(8, 8, 64, dtype=dtypes.int64, modulus=2**61 - 1),
]


def device_for(name):
    kind, _, architecture = name.partition("-")
    if kind != "opencl":
        return backends.target(architecture)
    from opencl.test_kernels import STYLES

    present = backends.find("opencl")
    return type(present)(0, present.handle, STYLES[architecture])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cpu-avx2", marks=pytest.mark.skipif(L2_BYTES != 2**20, reason="tuned for 1 MiB of L2")),
        "cuda-sm_90",
        pytest.param("opencl-avx512", marks=pytest.mark.opencl),
        pytest.param("opencl-gpu", marks=pytest.mark.opencl),
    ],
)
def test_every_released_record_is_still_used(name, empty_cache):
    device, released = device_for(name), FOLDER / f"{name}.json"
    records.folder().mkdir(parents=True)
    installed = shutil.copy(released, records.folder() / f"{records.file_names(device)[1]}.json")
    stored, problems = records.read(installed), {records.key(case.problem): case.problem for case in CASES}
    assert stored == json.loads(released.read_text())["records"]
    for key, record in stored.items():
        kernel, config, reason = selection.choose(problems[key], device)
        assert kernel.name == record["kernel"] and "your tuning record" in reason, key
        dropped = {"tail": False}  # only Hopper's config still has it
        assert record["config"].items() <= (dropped | asdict(config)).items()


@dataclass(frozen=True)
class Grown(Config):
    prefetch: bool = False


class Growing(Planted):
    def candidates(self, problem):
        return [Grown(style, prefetch) for style in self.styles for prefetch in (True, False)]


def test_a_record_keeps_its_config_when_a_field_is_added(empty_cache, monkeypatch):
    device, problem = backends.find("cpu"), CASES[0].problem
    records.store(device, problem, {"kernel": "planted", "config": asdict(Config("tuned"))})
    monkeypatch.setattr(device, "kernels", [Growing("modelled", "tuned")])
    assert selection.choose(problem, device).config == Grown("tuned", prefetch=False)
