"""A traced expression as a flat list of nodes in JSON, and the function that replays it."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anymul.core import dtypes
from anymul.core.epilogue.expression import Expression, apply, fold

# An operation and the positions of its operands among the earlier nodes, or a leaf and its literal.
Node = tuple[Any, ...]


def nodes_of(root: Expression) -> list[Node]:
    nodes: list[Node] = []

    def record(node: Expression, operands: list[int]) -> int:
        nodes.append((node.operation, *operands) if operands else (node.operation, node.literal))
        return len(nodes) - 1

    fold(root, record)
    return nodes


def dumps(values: Sequence[Any]) -> str:
    """Nodes or numbers as one line of JSON. NumPy's numbers keep their dtypes, which affect the result's."""
    return json.dumps(_encoded(values), separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def loads(line: str) -> list[Any]:
    return json.loads(line, object_hook=_decoded)


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    if isinstance(value, np.generic):
        return {"dtype": dtypes.parse(value.dtype).name, "value": _encoded(value.item())}
    return {"real": value.real, "imag": value.imag} if isinstance(value, complex) else value


def _decoded(fields: dict[str, Any]) -> Any:
    return (
        dtypes.named(fields["dtype"]).numpy.type(fields["value"]) if "dtype" in fields else complex(**fields)
    )


@dataclass(frozen=True)
class Recorded:
    """The function of an epilogue that was traced elsewhere. Equal ones share their traces and plans."""

    nodes: str
    arrays: tuple[int, ...]  # the position of each `array` leaf among the arguments
    scalars: tuple[int, ...]
    keywords: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "recorded"

    def __call__(self, acc: Expression, /, *positional: Any, **named: Any) -> Expression:
        arguments = (*positional, *named.values())
        given = [position for position, argument in enumerate(arguments) if argument is not None]
        if tuple(named) != self.keywords or given != sorted(self.arrays + self.scalars):
            raise TypeError("an epilogue that was pickled with arguments takes only arguments of that form")
        positions = {"array": self.arrays, "scalar": self.scalars}
        values: list[Expression] = []
        for name, *rest in loads(self.nodes):
            if name in positions:
                values.append(arguments[positions[name][rest[0]]])
            elif name in ("constant", "unread"):
                values.append(Expression(name, literal=rest[0]))
            else:
                values.append(acc if name == "sum" else apply(name, *(values[i] for i in rest)))
        return values[-1]
