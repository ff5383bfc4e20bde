"""Which form of the loop nest a primitive takes, and the generator of a plain product's task."""

from __future__ import annotations

from llvmlite.ir import Module

from anymul.backends.cpu.codegen.amx.primitives import AmxPrimitive, InAmxOrder
from anymul.backends.cpu.codegen.gathering import GatheredMatrix
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.blocked.amx.loops import AmxLoopNest, InAmxOrderNest
from anymul.backends.cpu.kernels.blocked.lookahead import GatheringNest
from anymul.backends.cpu.kernels.blocked.loops import LoopNest, Variant

_NESTS: dict[type[Primitive], type[LoopNest]] = {AmxPrimitive: AmxLoopNest, InAmxOrder: InAmxOrderNest}


def nest_for(task: Task, variant: Variant) -> LoopNest:
    is_gathered = isinstance(task.a, GatheredMatrix) or isinstance(task.b, GatheredMatrix)
    return _NESTS.get(type(variant.primitive), GatheringNest if is_gathered else LoopNest)(task, variant)


def generate(module: Module, name: str, signature: Signature, variant: Variant) -> None:
    with define_task(module, name, signature) as task:
        task.decode_for(variant.primitive)
        nest_for(task, variant).generate()
