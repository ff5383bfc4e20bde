"""The packing jobs that read an operand for the residue kernel."""

from __future__ import annotations

from anymul.backends.cuda.common.arguments import Packing
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.packing import job
from anymul.backends.cuda.steps import Pointer

_BLOCK = 2048  # real numbers, which is 16 to a thread
_RUN = 8  # residues that a thread writes side by side


def residue_job(operand: GemmOperand, target: Pointer, plane_count: int) -> Packing:
    """Return the job that reads the operand in blocks, to write `plane_count` planes of residues."""
    rows, columns = _block(operand)
    run = min((1 + operand.read_as.is_complex) * _RUN, rows * columns // 128)
    return job(operand, target, plane_count, (rows, columns), run)


def _block(operand: GemmOperand) -> tuple[int, int]:
    """Return a block's rows, and its real numbers along K. For floats it is fixed, for the guard's sake."""
    if operand.read_as.is_exact and operand.problem.k <= 32:
        return 16, 32
    narrow = operand.is_across_k and operand.read_as.is_exact
    rows = min(64, 128 // operand.view.dtype.itemsize) if narrow else 16
    return rows, _BLOCK // rows
