"""The dtypes of a call: of its product, its epilogue and its result."""

from __future__ import annotations

from collections.abc import Sequence

from anymul.arrays.base import Library
from anymul.core import dtypes, semirings
from anymul.core.dtypes import DType
from anymul.core.epilogue.inference import Context
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options


def resolve_types(
    library: Library,
    inputs: Sequence[DType],
    out: DType | None,
    epilogue: Epilogue | None,
    options: Options,
    k: int = 2**30,
) -> tuple[DType, Program | None, DType]:
    """The product's dtype, the epilogue's program and the result's dtype. Raises if a cast is not allowed.

    An epilogue may widen an integer product, by as much as sums of `k` terms need, and its result then has
    the dtype of `out` where that is of no lower kind. One that changes nothing has no program.
    """
    a, b, *extras = inputs
    product = _product_type(library, a, b, options)
    if options.modulus and out and options.modulus > 2**out.digits:
        raise ValueError(f"matmul: an out of {out} cannot hold every residue modulo {options.modulus}")
    operands = (product, product) if options.modulus else (a, b)
    if not epilogue:
        dtypes.check_casts(*operands, product, product, out or product, options.casting)
        return product, None, product
    context = Context(
        product,
        tuple(extras),
        epilogue.key.scalar_types,
        default_float=library.default_float,
        promote=library.promote,
        weak_numpy_scalars=library.name == "PyTorch",
        operands=(a, b) if options.dtype is None and not (options.modulus or options.semiring) else None,
        exact_sums=_exact_sums(a, b, k),
        out=None if options.modulus else out,
    )
    program, types = epilogue.lowered(context)
    dtypes.check_casts(*operands, product, types.result, out or types.result, options.casting)
    if program.is_identity and types.stored is types.sums and not extras:
        return types.sums, None, types.sums
    if options.modulus:
        raise ValueError("matmul: modulus= and epilogue= cannot be combined")
    return types.sums, program, types.stored


def _exact_sums(a: DType, b: DType, k: int) -> DType | None:
    """The narrowest accumulator that holds every sum of `k` products of such integers."""
    if not (a.is_exact and b.is_exact):
        return None
    term = (2**a.digits - (a.kind != "i")) * (2**b.digits - (b.kind != "i"))
    return next((sums for sums in (dtypes.int32, dtypes.int64) if k <= (2**sums.digits - 1) // term), None)


def _product_type(library: Library, a: DType, b: DType, options: Options) -> DType:
    product = library.promote(a, b) if options.dtype is None else dtypes.parse(options.dtype)
    if options.semiring:
        given = None if options.dtype is None else product
        semiring = semirings.named(options.semiring)
        product = semirings.result_type(semiring, a, b, library.promote(a, b), given, library.default_float)
    if product in dtypes.FP8:
        raise TypeError(f"matmul: {product} is a type for operands; use bfloat16 or a wider dtype=")
    if options.modulus is None:
        return product
    if not (a.is_exact and b.is_exact):
        raise TypeError(f"matmul: modulus= needs integer operands, not {a} and {b}")
    if product.kind in "iu" and options.modulus <= 2**product.digits:
        return product
    if options.dtype is None:
        return dtypes.int64
    raise ValueError(f"matmul: dtype={product} cannot hold every residue modulo {options.modulus}")
