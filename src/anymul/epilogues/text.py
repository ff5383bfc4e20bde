"""An epilogue as JSON, which is how it travels in the graphs that PyTorch records."""

from __future__ import annotations

import functools
import json
from typing import Any

import numpy as np

from anymul.epilogues.expression import Expression, apply, fold, lift
from anymul.epilogues.tracing import Function, Trace


def builtin(number: Any) -> Any:
    """A NumPy scalar as one of Python's."""
    return number.item() if isinstance(number, np.generic) else number


@functools.lru_cache(maxsize=1024)
def dumps(key: Trace) -> str:
    """The text of a function whose parameters are the sum, the trace's arrays and then its scalars."""
    nodes: list[list[Any]] = []

    def record(node: Expression, operands: list[int]) -> int:
        if node.operation == "constant":
            value = builtin(node.literal)
            nodes.append(
                ["complex", value.real, value.imag] if type(value) is complex else ["constant", value]
            )
        elif node.operation in ("array", "scalar"):
            nodes.append(["argument", node.literal + len(key.arrays) * (node.operation == "scalar")])
        else:
            nodes.append([node.operation, *operands])
        return len(nodes) - 1

    fold(key.expression, record)
    return json.dumps(nodes, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def loads(text: str) -> Function:
    """The function that `dumps` wrote."""

    def recorded(acc: Expression, *arguments: Expression) -> Expression:
        leaves: dict[str, Function] = {
            "sum": lambda: acc,
            "argument": arguments.__getitem__,
            "constant": lift,
            "complex": lambda real, imaginary: lift(complex(real, imaginary)),
        }
        values: list[Expression] = []
        for name, *rest in json.loads(text):
            values.append(leaves[name](*rest) if name in leaves else apply(name, *(values[i] for i in rest)))
        return values[-1]

    return recorded
