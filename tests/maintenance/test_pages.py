"""The maintainers' pages must name files that exist, and their example kernels must work."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.backends.probes import probe
from anymul.core import dtypes
from anymul.dispatch import plan_cache

ROOT = Path(__file__).parents[2]
PACKAGE, INTERNALS = ROOT / "src" / "anymul", ROOT / "docs" / "internals"
ARCHITECTURE = ROOT / "docs" / "architecture.md"
PAGES = [ROOT / "CONTRIBUTING.md", ARCHITECTURE, INTERNALS / "cost-models.md", *INTERNALS.glob("adding-*.md")]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_paths_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"`([a-z_]+/(?:[a-z_0-9]+/)*(?:[a-z_0-9]+\.\w+)?)`", text)
    assert not [x for x in paths if not any((top / x).exists() for top in (PACKAGE, ROOT, ROOT / "tests"))]
    assert not [x for x in re.findall(r"\]\(([\w./-]+)", text) if not (page.parent / x).exists()]


def test_the_source_map_lists_every_package():
    text = ARCHITECTURE.read_text("utf-8")
    assert not [x.parent.name for x in PACKAGE.glob("*/__init__.py") if f"`{x.parent.name}/`" not in text]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The names that each Python block of the page on kernels defines. Triton needs its source in a file."""
    text, found = (INTERNALS / "adding-a-kernel.md").read_text("utf-8"), []
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        (path := tmp_path_factory.mktemp("example") / "naive.py").write_text(block, "utf-8")
        found.append(lambda path=path: SimpleNamespace(**runpy.run_path(str(path))))
    return found


def test_the_example_cpu_kernel_multiplies(examples, monkeypatch):
    cpu, draw = backends.find("cpu"), np.random.default_rng(0)
    monkeypatch.setattr(cpu, "kernels", [*cpu.kernels, examples[0]().Naive(cpu.isa)])
    a, b, bias = (draw.integers(-9, 10, shape).astype(float) for shape in ((3, 40, 7), (3, 9, 7), 9))
    try:
        assert np.array_equal(anymul.matmul(a, b.mT, kernel="naive"), a @ b.mT)
        assert np.array_equal(anymul.linear(a, b[0], bias, kernel="naive"), a @ b[0].T + bias)
    finally:
        plan_cache.forget()


def test_the_example_cuda_kernel_compiles(examples, monkeypatch):
    from anymul.backends.cuda.steps import Arena
    from anymul.backends.cuda.toolchain import compiler

    kernel, problem = (
        examples[1]().Naive(backends.target("sm_90")),
        probe(dtypes.float64, 99, 50, 7, "nt", True),
    )
    monkeypatch.setattr(compiler, "program", lambda step: examples[2]().multiply)
    (step,) = kernel.steps(problem, kernel.legal_configs(problem)[0], Arena())
    ptx = compiler.compile_step(step, 90).ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") < ptx.index("fma.rn.f64")
