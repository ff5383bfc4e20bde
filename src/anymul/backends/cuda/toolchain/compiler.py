"""Compiles a step to a cubin, with no GPU, and without Triton's launcher or cache."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from typing import Any

from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from anymul.backends.cuda.steps import Number, Parameter, Pointer, Scalar, Step, TensorMap
from anymul.backends.cuda.toolchain import miscompiles, multicast
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.backends.cuda.toolchain.builtins import constant, element_name, element_type, stage_layout
from anymul.core.problem import ALIGNMENT

_front_end = threading.Lock()  # it parses and caches in shared Python objects


def program(step: Step) -> Any:
    module, _, function = step.program.rpartition(".")
    return getattr(importlib.import_module(f"anymul.backends.cuda.{module}"), function)


def compile_step(step: Step, capability: int, parsed: Callable[[], None] = lambda: None) -> Binary:
    constants = {path: constant(leaf) for path, leaf in step.leaves() if not isinstance(leaf, Parameter)}
    divisors = {path: _divisor(leaf) for path, leaf in step.leaves()}
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items() if divisor > 1}
    with _front_end:
        function = program(step)
        signature = dict(zip(function.arg_names, map(type_name, step.arguments), strict=True))
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)
    options = {"num_warps": step.warps, "num_stages": step.stages, "maxnreg": step.registers}
    options["enable_fp_fusion"] = step.contracts
    # Outside a debug build, Triton would write out a check of each integer operation only to drop it.
    return compile_source(source, capability, options | {"sanitize_overflow": False}, parsed)


def compile_source(
    source: Any, capability: int, requested: dict[str, Any], parsed: Callable[[], None] = lambda: None
) -> Binary:
    """Compile as `triton.compile` does, but without its cache, whose key takes a second to compute.

    It calls `parsed` as it leaves the front end, which is the part that holds the GIL.
    """
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    # Naming the architecture keeps TRITON_OVERRIDE_ARCH from compiling for another card than the launch's.
    # Triton would take PTXAS_OPTIONS as it was on import, and not as the cache's key has it.
    fixed = {"arch": f"sm{capability}", "ptx_options": knobs.nvidia.ptxas_options}
    options = backend.parse_options(
        {"enable_reflect_ftz": False, "enable_fp_fusion": True, **fixed, **requested}
    )
    metadata: dict[str, Any] = {"target": target, **vars(options)}
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    with _front_end:
        ir.load_dialects(context)
        backend.load_dialects(context)
        code = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    parsed()
    outputs = {}
    for name, stage in stages.items():
        code = stage(code, metadata)
        outputs[name] = code = miscompiles.avoided(multicast.rewrite(code)) if name == "ptx" else code
    if metadata["global_scratch_size"]:
        raise ValueError(f"{metadata['name']} asks Triton for scratch memory, which anymul does not give it")
    maps = metadata.get("tensordesc_meta") or []
    return Binary(
        metadata["name"], 32 * metadata["num_warps"], metadata["shared"], maps, outputs["ptx"], code
    )


def type_name(argument: Any) -> Any:
    match argument:
        case tuple():
            names = map(type_name, argument)
            return argument._make(names) if hasattr(argument, "_make") else tuple(names)
        case Pointer():
            return f"*{element_name(argument.dtype)}"
        case Number():
            return "i64" if argument.wide else "i32"
        case Scalar():
            return element_name(argument.dtype)
        case TensorMap():
            dtype = argument.pointer.dtype
            layout = stage_layout(*argument.block, element_type(dtype))
            return f"tensordesc<{element_name(dtype, fp8=True)}{[1, *argument.block]},{layout!r}>"
    return "constexpr"


def _divisor(leaf: Any) -> int:
    if isinstance(leaf, Pointer):
        return ALIGNMENT if leaf.aligned else 1
    return leaf.divisor if isinstance(leaf, Number) else 1
