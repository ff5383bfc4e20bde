from pathlib import Path

import pytest

from .processes import run_in_the_interpreter


@pytest.mark.parametrize(
    "name",
    [
        "interpreted_checks.py",
        "interpreted_distances.py",
        "interpreted_guard.py",
        "interpreted_residues.py",
        "test_streaming.py",
    ],
)
def test_portable_programs_in_the_interpreter(name):
    run_in_the_interpreter(Path(__file__).with_name(name))
