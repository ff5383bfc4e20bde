"""The accuracy contract as code, shared by the tests, the tuner, the scoreboard and the lab.

a, b = operands("lognormal_4", dtypes.float32, 1000, 900, 800)
verdict = Reference(a, b).judge(anymul.matmul(a, b))
assert verdict.passed, verdict
"""

from anymul.accuracy.checksum import Checksum
from anymul.accuracy.data import families, is_exact, operands
from anymul.accuracy.poison import Poisoned
from anymul.accuracy.scoring import ALWAYS_ALLOWED, Reference, Verdict

__all__ = [
    "ALWAYS_ALLOWED",
    "Checksum",
    "Poisoned",
    "Reference",
    "Verdict",
    "families",
    "is_exact",
    "operands",
]
