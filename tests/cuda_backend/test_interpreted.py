import os
import subprocess
import sys
from pathlib import Path

import pytest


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
    """Triton chooses its interpreter as it is imported, so the checks need a process of their own."""
    checks = Path(__file__).with_name(name)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(checks)],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
