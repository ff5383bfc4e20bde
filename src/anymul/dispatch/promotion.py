"""The dtypes of a call: of its product, its epilogue and its result."""

from __future__ import annotations

from collections.abc import Sequence

from anymul.arrays.base import Library
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options


def resolve_types(
    library: Library, inputs: Sequence[DType], out: DType | None, epilogue: Epilogue | None, options: Options
) -> tuple[DType, Program | None, DType]:
    """The product's dtype, the epilogue's program and the result's dtype. Raises if a cast is not allowed."""
    a, b, *extras = inputs
    product = _product_type(library, a, b, options)
    program, result = (None, product)
    if epilogue:
        if options.modulus:
            raise ValueError("matmul: modulus= and epilogue= cannot be combined")
        program, result = epilogue.lower(product, extras, library.default_float)
    if options.modulus and out and options.modulus > 2**out.digits:
        raise ValueError(f"matmul: an out of {out} cannot hold every residue modulo {options.modulus}")
    operands = (product, product) if options.modulus else (a, b)
    dtypes.check_casts(*operands, product, result, out or result, options.casting)
    return product, program, result


def _product_type(library: Library, a: DType, b: DType, options: Options) -> DType:
    product = library.promote(a, b) if options.dtype is None else dtypes.parse(options.dtype)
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
