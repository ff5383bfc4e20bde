import os
import subprocess
import sys


def run_in_the_interpreter(checks):
    """Run a file of tests in a process of its own, since Triton chooses its interpreter as it is imported."""
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(checks)],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
