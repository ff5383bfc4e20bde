"""A CUDA device whose memory is the host's and whose programs run in Triton's interpreter.

TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import ctypes
import importlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.extra import libdevice
from triton.runtime import interpreter

from anymul.backends.base import Buffer
from anymul.backends.cuda.common.device import accumulators, groups, guard, pools, semirings
from anymul.backends.cuda.common.device.ptx import pdl
from anymul.backends.cuda.common.device.splitting import int8_slices, split_terms
from anymul.backends.cuda.device import CudaDevice
from anymul.backends.cuda.kernels.refinement.device import elements, rounding
from anymul.backends.cuda.runtime import cards
from anymul.backends.cuda.steps import Number, Pointer, Scalar
from anymul.backends.cuda.toolchain import builtins, compiler
from anymul.core.symbolic import deferred

from .emulated_threads import emulate_threads


def _as_numpy(handle):
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(self, source, target, *rounding):
    if target.scalar == tl.bfloat16:
        data = _as_numpy(source).astype(ml_dtypes.bfloat16).view(np.uint16)
    else:
        data = _as_numpy(source).astype(interpreter._get_np_dtype(target))
    return interpreter.TensorHandle(data, target.scalar)


def _dot(self, a, b, sums, *precision):
    wide = np.int64 if sums.dtype.scalar.is_int() else np.float64
    data = _as_numpy(a).astype(wide) @ _as_numpy(b).astype(wide) + sums.data
    return interpreter.TensorHandle(data.astype(sums.data.dtype), sums.dtype.scalar)


def _elementwise(function):
    def apply(x):
        return tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.dtype), x.type)

    return apply


def _reduction(terms, axis, operation):
    """The interpreter would call a reduction's own function for each element."""
    data = getattr(np, operation).reduce(terms.handle.data, axis, terms.handle.data.dtype)
    kind = tl.block_type(terms.dtype, list(data.shape)) if data.ndim else terms.dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), terms.dtype), kind)


def _mend_interpreter():
    """It has no bfloat16 arithmetic and no libdevice, and reads loop bounds in a way that NumPy refuses."""
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot = _dot
    builder.create_splat = lambda self, kind, x: interpreter.TensorHandle(
        np.full(kind.shape, x.data[0], x.data.dtype), x.dtype.scalar
    )
    builder.create_minnumf = lambda self, x, y: self.binary_op(x, y, np.fmin)
    builder.create_maxnumf = lambda self, x, y: self.binary_op(x, y, np.fmax)
    for name, function in {"rint": np.rint, "exp": np.exp, "log": np.log, "tanh": np.tanh}.items():
        setattr(libdevice, name, _elementwise(function))
    libdevice.popc = _elementwise(lambda x: np.bitwise_count(x).astype(x.dtype))
    semirings.add_along = _reduction
    libdevice.sqrt_rn = _elementwise(np.sqrt)
    libdevice.erf = lambda x: tl.erf(x)
    # It takes constants as plain Python values.
    builtins.tl = SimpleNamespace(**vars(tl) | {"constexpr": lambda value: value})
    for module in (
        int8_slices,
        groups,
        guard,
        split_terms,
        accumulators,
        semirings,
        pools,
        elements,
        rounding,
    ):
        vars(module).update(
            {name: x.value for name, x in vars(module).items() if isinstance(x, tl.constexpr)}
        )
    builtins.scalar = lambda value, dtype: tl.full((), value, dtype)
    tl.inline_asm_elementwise = lambda code, constraints, operands, *rest: (
        tl.exp2(*operands) if code.startswith("ex2") else operands[0]
    )
    builtins.has_pdl = builtins.has_tensor_memory = lambda: False
    for function in (pdl.grid_dependency_wait, tl.zeros):
        interpreter._patch_lang(function.fn)
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    interpreter.InterpretedFunction.__call__ = lambda self, *given, **named: self.rewrite()(*given, **named)


def _without_layouts(*names):
    """These programs use Gluon only to choose layouts, which the interpreter has no need of."""
    gluon.jit = triton.jit
    without_layouts = {
        "arange": lambda start, end, layout: tl.arange(start, end),
        "convert_layout": lambda values, layout: values,
        "BlockedLayout": lambda *fields: None,
        "SliceLayout": lambda *fields: None,
    }
    for name in names:
        module = importlib.import_module(f"anymul.backends.cuda.{name}")
        module.gl = SimpleNamespace(**vars(tl) | without_layouts)


_mend_interpreter()
_without_layouts("common.device.packing", "common.device.layouts", "kernels.streaming.device")
emulate_threads()


def _value(argument, given):
    match argument:
        case tuple():
            values = [_value(item, given) for item in argument]
            return argument._make(values) if hasattr(argument, "_make") else tuple(values)
        case Pointer():
            data = np.array([given[argument.slot] + argument.offset], np.uint64)
        case Number():
            data = np.array([argument.value], np.int64 if argument.wide else np.int32)
        case Scalar():
            data = np.array([given[argument.slot]], argument.dtype.numpy)
        case None:
            return None
        case _:
            return builtins.constant(argument)
    kind = tl.str_to_ty(compiler.type_name(argument), None)
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def interpret(steps, *given):
    for step in steps:
        function, arguments = compiler.program(step), _value(step.arguments, given)
        interpreter.interpreter_builder.set_grid_dim(step.blocks, 1, 1)
        for block in range(step.blocks):
            interpreter.interpreter_builder.set_grid_idx(block, 0, 0)
            with np.errstate(all="ignore"):
                function(*arguments)


class InterpretedDevice(CudaDevice):
    def __init__(self):
        super().__init__(cards.representative(80), "interpreter", 1 << 30, None)
        self.build = deferred(lambda steps: lambda stream, *given: interpret(steps, *given))

    def allocate(self, nbytes):
        memory = np.full(nbytes + 256, 0xA5, np.uint8)
        return Buffer(memory.ctypes.data + -memory.ctypes.data % 256, memory)

    def upload(self, target, source):
        ctypes.memmove(target, source.ctypes.data, source.nbytes)

    def download(self, target, source):
        ctypes.memmove(target.ctypes.data, source, target.nbytes)
