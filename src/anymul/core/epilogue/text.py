"""An epilogue as JSON, which is how it travels in the graphs that PyTorch records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anymul.core.epilogue import recording
from anymul.core.epilogue.recording import Node as Node
from anymul.core.epilogue.recording import nodes_of as nodes_of
from anymul.core.epilogue.tracing import Epilogue


def builtin(number: Any) -> Any:
    """A NumPy scalar as one of Python's."""
    return number.item() if isinstance(number, np.generic) else number


def dumps(nodes: Sequence[Node], numbers: Sequence[Any]) -> str:
    """The nodes on one line, and the values of the scalar arguments on the next."""
    return f"{recording.dumps(nodes)}\n{recording.dumps(numbers)}"


def loads(text: str, arrays: Sequence[Any]) -> Epilogue:
    """The epilogue that `dumps` wrote, with these arrays for its array arguments."""
    nodes, _, numbers = text.partition("\n")
    arguments = (*arrays, *recording.loads(numbers))
    positions = tuple(range(len(arguments)))
    return Epilogue(recording.Recorded(nodes, positions[: len(arrays)], positions[len(arrays) :]), arguments)
