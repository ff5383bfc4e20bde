"""Runs the Python examples of each page in order, as a reader would.

A block that follows the comment `<!-- sketch -->` is a fragment, and is not run.
"""

import re
import runpy
import shutil
from pathlib import Path

import pytest

from anymul import backends

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<!<!-- sketch -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {
    "cuda": "cuda|cupy",
    "opencl": "opencl",
}  # the words by which an example shows that it needs a device
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, set_environment):
    set_environment(ANYMUL_CACHE_DIR=tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    text, namespace, (_, missing) = page.read_text("utf-8"), {"__name__": "__main__"}, backends.survey()
    for block in BLOCK.finditer(text):
        if not any(re.search(NEEDS[kind], block[1]) for kind in missing):
            at_its_own_line = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(at_its_own_line, page, "exec"), namespace)


def test_the_readmes_table_is_that_of_the_stored_runs(tmp_path):
    pytest.importorskip("matplotlib")
    folder = shutil.copytree(ROOT / "docs" / "headline", tmp_path / "docs" / "headline")
    shutil.copy(ROOT / "README.md", tmp_path)
    runpy.run_path(str(folder / "draw.py"), run_name="__main__")
    assert (tmp_path / "README.md").read_text("utf-8") == (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = [re.sub(r"[^\w -]", "", line).lower() for line in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (file, anchor)


def test_the_tables_of_rates_and_programs_are_those_of_the_stored_timings(tmp_path):
    pytest.importorskip("matplotlib")
    folder = shutil.copytree(ROOT / "docs" / "results", tmp_path / "docs" / "results")
    pages = "docs/performance.md", "README.md"
    for page in pages:
        shutil.copy(ROOT / page, tmp_path / page)
    runpy.run_path(str(folder / "draw.py"))["main"]()
    for page in pages:
        assert (tmp_path / page).read_text("utf-8") == (ROOT / page).read_text("utf-8")
