"""An epilogue as JSON, which is how it travels in the graphs that PyTorch records."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from anymul.core.epilogue.expression import Expression, apply, fold, lift
from anymul.core.epilogue.tracing import Epilogue, Function

# An operation and the positions of its operands among the earlier nodes, or a leaf and its literal.
Node = tuple[Any, ...]


def nodes_of(root: Expression) -> list[Node]:
    nodes: list[Node] = []

    def record(node: Expression, operands: list[int]) -> int:
        nodes.append((node.operation, *operands) if operands else (node.operation, node.literal))
        return len(nodes) - 1

    fold(root, record)
    return nodes


def builtin(number: Any) -> Any:
    """A NumPy scalar as one of Python's."""
    return number.item() if isinstance(number, np.generic) else number


def dumps(nodes: Sequence[Node], numbers: Sequence[Any]) -> str:
    """The nodes on one line, and the values of the scalar arguments on the next."""

    def encode(number: Any) -> Any:
        return {"real": number.real, "imag": number.imag} if type(number) is complex else builtin(number)

    return "\n".join(json.dumps(part, default=encode, separators=(",", ":")) for part in (nodes, numbers))


def loads(text: str, arrays: Sequence[Any]) -> Epilogue:
    """The epilogue that `dumps` wrote, with these arrays for its array arguments."""
    nodes, _, numbers = text.partition("\n")
    return Epilogue(_function(nodes, len(arrays)), (*arrays, *_parsed(numbers)))


@functools.lru_cache(maxsize=1024)
def _parsed(line: str) -> list[Any]:
    return json.loads(line, object_hook=lambda parts: complex(**parts))


@functools.lru_cache(maxsize=1024)
def _function(nodes: str, arrays: int) -> Function:
    def recorded(acc: Expression, *arguments: Expression) -> Expression:
        leaves: dict[str, Function] = {
            "sum": lambda _: acc,
            "array": lambda index: arguments[index],
            "scalar": lambda index: arguments[arrays + index],
            "constant": lift,
        }
        values: list[Expression] = []
        for name, *rest in _parsed(nodes):
            values.append(leaves[name](*rest) if name in leaves else apply(name, *(values[i] for i in rest)))
        return values[-1]

    return recorded
