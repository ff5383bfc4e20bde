"""Verify, tune and race your own kernel.

    report = anymul.lab.run("my_kernel.cu", shapes=[1024, "9x7x17"])
    print(report)
    report.write_html("report.html")

A `declaration` in the file makes it a `UserKernel`, which a `session` verifies, sanitizes and times.
"""

from anymul.lab.kernel import UserKernel, ladder, load
from anymul.lab.report import Report
from anymul.lab.session import compile_for, run

__all__ = ["Report", "UserKernel", "compile_for", "ladder", "load", "run"]
