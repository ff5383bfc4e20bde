"""The guard of inline FP16x3, whose verdict on an element of C follows from its row and column alone.

A row's range statistics are a word of bits, each of which only makes the verdict worse. So the word of
several intervals, or of several rows, is the OR of theirs. docs/internals/proofs.md proves the test.

    | 8 bits: scale | 9 bits: deficit of the intervals with a faint entry | 9 bits: deficit | 5 flags |

A deficit is the interval's width less its surplus, as one bit for each 8. Only the packing pass's words,
which are for single intervals, have a scale.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from anymul.backends.cuda.common.device import guard
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.splitting import split_terms

_HAS_LOW = tl.constexpr(1)
_OUT_OF_RANGE = tl.constexpr(2)
_NOT_ZERO = tl.constexpr(4)
# Inverted within a span, so that OR merges them. `closed` flips them back.
_INTEGERS, _ONE_HOT = tl.constexpr(8), tl.constexpr(16)
_FLAG_BITS, _DEFICIT_BITS = tl.constexpr(5), tl.constexpr(9)
_STATISTICS = tl.constexpr(2**23 - 1)


@triton.jit
def faint_count(x, top):
    is_faint = (tl.abs(split_terms.scaled_rows(x, top)) < split_terms.FAINT_BELOW) & (x != 0)
    return tl.sum(is_faint.to(tl.int32), 1)


@triton.jit
def split(x):
    """Return the FP16x3 terms of one interval, and each row's largest magnitude and scaling exponent."""
    largest = tl.max(tl.abs(x), 1)  # which leaves out a NaN, whose row is NaN in any arithmetic
    top = split_terms.clamped_top(largest.to(tl.int32, bitcast=True))
    return split_terms.to_fp16x3(x, top)[0], largest, top


@triton.jit
def word(largest, top, strong, faint, has_low, WIDTH: tl.constexpr):
    """Return each row's word for one interval, from the counts of its strong and faint entries."""
    bits = largest.to(tl.int32, bitcast=True)
    deficit = (1 << tl.minimum((faint - strong + (WIDTH + 7)) >> 3, _DEFICIT_BITS)) - 1
    found = (
        deficit << _FLAG_BITS
        | tl.where(faint > 0, deficit << _FLAG_BITS + _DEFICIT_BITS | _HAS_LOW, 0)
        | tl.where(has_low, _HAS_LOW, 0)
        | tl.where(top != bits >> 23, _OUT_OF_RANGE, 0)
        | tl.where(split_terms.has_fraction(largest), _INTEGERS | _ONE_HOT, 0)
        | tl.where((strong != 1) | (bits & 0x7FFFFF != 0), _ONE_HOT, 0)
    )
    return tl.where(bits != 0, found | _NOT_ZERO, 0)


@triton.jit
def survey(x):
    """Return the terms of one interval of these rows, and each row's word with its scale."""
    terms, largest, top = split(x)
    strong = tl.sum((tl.abs(terms[0]) > split_terms.LEAST_STRONG).to(tl.int32), 1)
    has_low = tl.max((terms[1].to(tl.int16, bitcast=True) != 0).to(tl.int32), 1) != 0
    return (
        terms,
        split_terms.unscaling(top).to(tl.int32, bitcast=True)
        | word(largest, top, strong, faint_count(x, top), has_low, x.shape[1]),
    )


@triton.jit
def scale_in(words):
    return (words & ~_STATISTICS).to(tl.float32, bitcast=True)


@triton.jit
def closed(words):
    """Return the words of a whole span, from the OR of its intervals' words."""
    return tl.where(words & _NOT_ZERO != 0, words & _STATISTICS ^ (_INTEGERS | _ONE_HOT), 0)


@triton.jit
def _objects(a, b):
    """Whether rows with the words `a` fail the test beside those with `b`. `rejects` asks both ways."""
    faint = libdevice.popc(a >> _FLAG_BITS + _DEFICIT_BITS)
    too_faint = (faint > 0) & (faint + libdevice.popc(b >> _FLAG_BITS & (1 << _DEFICIT_BITS) - 1) > 8)
    may_be_exact = (a & b & _INTEGERS != 0) | (b & _ONE_HOT != 0)
    return (a & _OUT_OF_RANGE != 0) | too_faint | may_be_exact & (a & _HAS_LOW != 0)


@triton.jit
def rejects(a, b):
    """Whether FP16x3 may break the contract on rows with these `closed` words."""
    return _objects(a, b) | _objects(b, a)


@triton.jit
def words_at(ranges, schedule, matrix, span, rows):
    place = batch_offset(matrix, schedule.batch, ranges.places)
    return ranges.words + (place.to(tl.int64) * schedule.guard.spans + span) * ranges.rows + rows


@triton.jit
def rejected(schedule, matrix, rows, columns):
    """Return which elements of a tile some span rejects. Indices past C's are not read."""
    found = rows + columns < 0
    for span in range(schedule.guard.spans):
        a = tl.load(words_at(schedule.guard.a, schedule, matrix, span, rows), rows < schedule.m, other=0)
        b = tl.load(
            words_at(schedule.guard.b, schedule, matrix, span, columns), columns < schedule.n, other=0
        )
        found |= rejects(a, b)
    return found


@triton.jit
def is_open(element_guard):
    """Whether any element may have been rejected."""
    return tl.load(element_guard.busy + guard.NATIVE_LEVEL) != 0
