"""Applies the epilogue to finished accumulators, and stores them in C. `result` is an `arguments.Result`.

`rows` and `columns` are a column and a row of indices. A complex product has two columns for each element.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from anymul.backends.cuda.common.device.matrices import batch_offset, column_offsets, convert, row_offsets
from anymul.backends.cuda.toolchain import builtins


@triton.jit
def _rough_exp(x):
    """Return `exp(x)` with subnormal results as 0, on which `tl.exp` spends three instructions of five."""
    return tl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x * 1.4426950408889634], tl.float32, True, 1
    )


@triton.jit
def apply(operation: tl.constexpr, x, y, z, ROUGH: tl.constexpr):
    """Apply one operation of an epilogue. `ROUGH` allows an error of a few float32 ulps."""
    if operation == "add":
        value = x + y
    elif operation == "subtract":
        value = x - y
    elif operation == "multiply":
        value = x * y
    elif operation == "multiply_high":  # of unsigned words; only residue arithmetic asks for it
        value = tl.umulhi(x.to(tl.uint32), y.to(tl.uint32))
    elif operation == "negative":
        value = x * -1 if x.dtype.is_floating() else 0 - x
    elif operation == "less":
        value = x < y
    elif operation == "less_equal":
        value = x <= y
    elif operation == "equal":
        value = x == y
    elif operation == "minimum":
        value = tl.minimum(x, y, tl.PropagateNan.ALL)
    elif operation == "maximum":
        value = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif operation == "where":
        value = tl.where(x != 0, y, z)
    elif operation == "divide":
        value = x / y if ROUGH or x.dtype == tl.float64 else tl.div_rn(x, y)
    elif operation == "round":
        value = libdevice.rint(x)
    elif operation == "exp":
        value = _rough_exp(x) if ROUGH and x.dtype == tl.float32 else libdevice.exp(x)
    elif operation == "log":
        value = libdevice.log(x)
    elif operation == "sqrt":
        value = libdevice.sqrt_rn(x)
    elif operation == "sin":
        value = libdevice.sin(x)
    elif operation == "cos":
        value = libdevice.cos(x)
    elif operation == "tanh":
        value = libdevice.tanh(x)
    else:
        tl.static_assert(operation == "erf")
        value = libdevice.erf(x)
    return value.to(x.dtype)


@triton.jit
def _load_extra(result, extra, matrix, rows, columns, part: tl.constexpr):
    """Load a tile of one of the epilogue's arrays. A broadcast axis stays of length 1, to save loads."""
    pointers = extra.pointer + batch_offset(matrix, result.batch, extra.batch_strides) + part
    inside = result.c.rows > 0
    if extra.row_stride is not None:
        pointers += rows * extra.row_stride
        inside &= rows < result.c.rows
    if extra.column_stride is not None:
        pointers += columns * extra.column_stride
        inside &= columns < extra.columns
    value = convert(tl.load(pointers, inside, other=0), extra.dtype, result.epilogue.dtype)
    return -value if extra.conjugate and part == 1 else value


@triton.jit
def _evaluate(result, matrix, rows, columns, acc):
    # Triton compiles a function once for each signature, so no call here may take the growing `values`.
    program: tl.constexpr = result.epilogue
    WORKING: tl.constexpr = program.dtype.triton
    ROUGH: tl.constexpr = result.c.dtype.kind == "f" and result.c.dtype.itemsize == 2
    values = ()
    for i in tl.static_range(len(program.steps)):
        if program.steps[i].operation == "sum":
            value = acc[program.steps[i].arguments[0]].to(WORKING)
        elif program.steps[i].operation == "array":
            value = _load_extra(
                result,
                result.extras[program.steps[i].arguments[0]],
                matrix,
                rows,
                columns,
                program.steps[i].arguments[1],
            )
        elif program.steps[i].operation == "scalar":
            value = result.scalars[program.steps[i].arguments[0]]
        elif program.steps[i].operation == "constant":
            value = builtins.scalar(program.steps[i].arguments[0], WORKING)
        else:
            x = values[program.steps[i].arguments[0]]
            y = values[program.steps[i].arguments[1 % len(program.steps[i].arguments)]]
            z = values[program.steps[i].arguments[-1]]
            value = apply(program.steps[i].operation, x, y, z, ROUGH)
        values += (value,)
    parts = ()
    for part in tl.static_range(len(program.outputs)):
        whole, _ = tl.broadcast(values[program.outputs[part]], acc[0])
        parts += (convert(whole, program.dtype, result.c.dtype),)
    return parts


@triton.jit
def neighbours(acc):
    """Return the tile with each column exchanged with the other of its pair."""
    even, odd = tl.split(acc.reshape(acc.shape[0], acc.shape[1] // 2, 2))
    return tl.join(odd, even).reshape(acc.shape[0], acc.shape[1])


@triton.jit
def finish(result, matrix, rows, columns, acc, others):
    """Return the values to store, as a tuple: two only if the epilogue makes a real product complex.

    `others` is `neighbours(acc)` in the layout of `acc`; only a complex epilogue reads it.
    """
    if result.product.is_exact or result.epilogue is None:
        acc = convert(acc, result.product.accumulator, result.product)
    if result.epilogue is None:
        parts = (acc,)
    elif result.product.is_complex:
        is_real = columns % 2 == 0
        elements = tl.where(is_real, acc, others), tl.where(is_real, others, acc)
        real, imaginary = _evaluate(result, matrix, rows, columns // 2, elements)
        parts = (tl.where(is_real, real, imaginary),)
    else:
        parts = _evaluate(result, matrix, rows, columns, (acc,))
    return parts


@triton.jit
def put(result, matrix, rows, columns, parts):
    """Store what `finish` gave. Of a symmetric result, the upper triangle is stored and mirrored."""
    start = result.c.pointer + batch_offset(matrix, result.batch, result.c.batch_strides)
    if builtins.given(result.c.axes):
        down = row_offsets(result.c.axes, rows)
        if result.c.dtype.is_complex:
            across = column_offsets(result.c.axes, columns // 2) + columns % 2
        else:
            across = column_offsets(result.c.axes, columns)
    elif result.product.is_complex and result.c.dtype.is_complex:
        down = rows * result.c.row_stride
        across = columns // 2 * result.c.column_stride + columns % 2
    else:
        down = rows * result.c.row_stride
        across = columns * result.c.column_stride
    inside = (rows < result.c.rows) & (columns < result.c.columns)
    if result.symmetric:
        PARTS: tl.constexpr = 2 if result.product.is_complex else 1
        elements = columns // PARTS
        mirrored = (
            rows * result.c.column_stride * (1 if result.c.dtype.is_complex else PARTS) + columns % PARTS
        )
        tl.store(start + elements * result.c.row_stride + mirrored, parts[0], inside & (rows < elements))
        inside &= rows <= elements
    for part in tl.static_range(len(parts)):
        tl.store(start + down + across + part, parts[part], inside)


@triton.jit
def store(result, matrix, rows, columns, acc):
    others = neighbours(acc) if result.product.is_complex else acc
    put(result, matrix, rows, columns, finish(result, matrix, rows, columns, acc, others))
