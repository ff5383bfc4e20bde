"""Which record, if any, decides a call."""

import json
import shutil
from dataclasses import replace

import pytest

from anymul import backends, records
from anymul.bench.cases import Case
from anymul.core import dtypes
from anymul.dispatch import selection
from anymul.records import journal

from .stand_ins import Planted

PROBLEM = Case(1000, 1000, 1000).problem


@pytest.fixture
def device(empty_cache, monkeypatch):
    device = backends.find("cpu")
    monkeypatch.setattr(device, "kernels", [Planted("modelled", "tuned", "shipped")])
    monkeypatch.setattr(records, "SHIPPED", empty_cache.parent / "shipped")
    return device


def record(style, **extras):
    return {"kernel": "planted", "config": {"style": style}, **extras}


def chosen(device, problem=PROBLEM):
    return selection.choose(problem, device).config.style


def test_the_users_record_comes_before_the_shipped_one_and_that_before_the_model(device):
    assert chosen(device) == "modelled"
    family = f"cpu-{device.tuned_as or device.architecture}.json"
    records.write(records.SHIPPED / family, device, {records.key(PROBLEM): record("shipped")})
    assert chosen(device) == "shipped"
    assert "shipped tuning record" in selection.choose(PROBLEM, device).reason
    records.store(device, PROBLEM, record("tuned"))
    assert chosen(device) == "tuned"


def test_a_record_serves_nearby_sizes_of_its_own_dtype_layout_and_device(device, monkeypatch):
    records.store(device, PROBLEM, record("tuned"))
    assert chosen(device, Case(1016, 1000, 984).problem) == "tuned"
    for changes in ({"m": 1100}, {"layout": "nt"}, {"dtype": dtypes.float64}, {"k": 1001}, {"batch": 2}):
        assert chosen(device, replace(Case(1000, 1000, 1000), **changes).problem) == "modelled"
    monkeypatch.setattr(device, "name", "another model")
    assert chosen(device) == "modelled"


def test_records_can_be_copied(device, set_environment, tmp_path):
    records.store(device, PROBLEM, record("tuned"))
    shutil.copytree(records.folder(), tmp_path / "elsewhere" / "records")
    set_environment(ANYMUL_CACHE_DIR=tmp_path / "elsewhere")
    assert chosen(device) == "tuned"


def test_a_record_outlives_a_field_that_was_removed(device):
    records.store(device, PROBLEM, {"kernel": "planted", "config": {"style": "tuned", "stages": 3}})
    assert chosen(device) == "tuned"


@pytest.mark.parametrize(
    "stale",
    [record("illegal"), record("tuned", kernel="gone"), record("tuned", config=7), {}, [1], None],
    ids=str,
)
def test_a_record_that_names_nothing_legal_is_passed_over(device, stale):
    records.store(device, PROBLEM, stale)
    assert chosen(device) == "modelled"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"",
        lambda text: b"\xff\x00" * 50,
        lambda text: b"[1, 2]",
        lambda text: b'{"format": 1, "records": 5}',
        lambda text: json.dumps(json.loads(text) | {"format": 99}).encode(),
    ],
)
def test_a_damaged_or_foreign_file_is_passed_over(device, damage):
    records.store(device, PROBLEM, record("tuned"))
    (path,) = records.stored()
    path.write_bytes(damage(path.read_bytes()))
    assert chosen(device) == "modelled"


def test_a_record_may_prefer_one_librarys_own_product(device, set_environment):
    records.store(device, PROBLEM, record("tuned", library="NumPy"))
    assert selection.choose(PROBLEM, device, library="NumPy").kernel
    set_environment(ANYMUL_LIBRARY=1)
    assert selection.choose(PROBLEM, device, library="NumPy").kernel is None
    assert selection.choose(PROBLEM, device, library="PyTorch").config.style == "tuned"


def test_the_static_rule_prefers_the_library_only_where_anymul_was_not_measured(
    device, set_environment, monkeypatch
):
    set_environment(ANYMUL_LIBRARY=1)
    for measured, size, expected in ((True, 2048, False), (False, 2048, True), (False, 2047, False)):
        monkeypatch.setattr(device, "measured", measured)
        assert (
            selection.choose(Case(size, size, size).problem, device, library="NumPy").kernel is None
        ) == expected


def test_the_journal_gives_back_its_problems(device, tmp_path):
    problems = [PROBLEM, Case(3, 3, 5, 7, dtypes.int8, modulus=5, gram=True).problem]
    for problem in problems:
        journal.append(tmp_path / "journal", device, problem)
    assert journal.read(tmp_path / "journal") == [("cpu", problem) for problem in problems]


@pytest.mark.parametrize("path", sorted(records.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_shipped_records_name_kernels_of_their_architecture(path):
    kernels = {kernel.name for kernel in backends.target(path.stem.split("-")[1]).kernels}
    named = {record["kernel"] for record in records.read(path).values()}
    assert named
    assert named <= kernels
