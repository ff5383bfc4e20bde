"""Runs the Python examples of each page in order, as a reader would.

A block that follows the comment `<!-- sketch -->` is a fragment, and is not run.
"""

import re
from pathlib import Path

import pytest

from anymul import backends

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<!<!-- sketch -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {
    "cuda": "cuda|cupy",
    "opencl": "opencl",
}  # the words by which an example shows that it needs a device
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, set_environment):
    set_environment(ANYMUL_CACHE_DIR=tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    text, namespace, (_, missing) = page.read_text("utf-8"), {"__name__": "__main__"}, backends.survey()
    for block in BLOCK.finditer(text):
        if not any(re.search(NEEDS[kind], block[1]) for kind in missing):
            at_its_own_line = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(at_its_own_line, page, "exec"), namespace)
