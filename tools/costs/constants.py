"""A back end's named constants: finds them in its source, gives them trial values, and rewrites them."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class Constant(NamedTuple):
    name: str  # such as hopper.costs.LOOP_COSTS['pairs'].start_us
    value: float
    is_optional: bool  # it is a record's field whose default is 0, so leaving it out drops its term
    path: Path
    node: ast.Constant | ast.keyword


class _Variable(NamedTuple):
    """A module's variable that holds constants."""

    name: str
    holders: list[ModuleType]  # the module that assigns it, and those that import it
    code: Any  # its expression, with `_values[i]` for constant i


class Constants(Sequence[Constant]):
    """The positive numbers in those of a package's module-level assignments whose names match a pattern.

    A number may stand alone, or be a record's field or a dict's value. Only loaded modules are searched.
    """

    def __init__(self, package: str, pattern: str) -> None:
        self._found: list[Constant] = []
        self._variables: list[_Variable] = []
        modules = [module for name, module in sorted(sys.modules.items()) if name.startswith(f"{package}.")]
        for module in modules:
            prefix = ".".join(module.__name__.split(".")[-2:])
            for name, node in _assignments(Path(str(module.__file__))):
                if re.search(pattern, name):
                    holders = [x for x in modules if vars(x).get(name) is vars(module)[name]]
                    source = self._templated(module, f"{prefix}.{name}", node)
                    code = compile(source, name, "eval")
                    is_shared = not name.startswith("_")
                    self._variables.append(_Variable(name, [module, *holders * is_shared], code))
        if not self._found:
            raise ValueError(f"no name of a number in {package} matches {pattern!r}")

    def __len__(self) -> int:
        return len(self._found)

    def __getitem__(self, index: Any) -> Any:
        return self._found[index]

    def _templated(
        self, module: ModuleType, name: str, node: ast.expr, field: ast.keyword | None = None
    ) -> str:
        """Note the expression's constants, and return its source. `field` holds it, if that is optional."""
        match node:
            case ast.Constant(value=int(value) | float(value)) if value > 0:
                self._found.append(
                    Constant(name, value, bool(field), Path(str(module.__file__)), field or node)
                )
                return f"_values[{len(self._found) - 1}]"
            case ast.Dict(keys=keys, values=values) if all(keys):
                labels = [ast.unparse(key) for key in keys if key]
                parts = (
                    self._templated(module, f"{name}[{x}]", y) for x, y in zip(labels, values, strict=True)
                )
                return "{" + ", ".join(map("{}: {}".format, labels, parts)) + "}"
            case ast.Call(func=ast.Name(id=record), args=[], keywords=keywords):
                defaults = getattr(vars(module).get(record), "_field_defaults", {})
                parts = (
                    self._templated(
                        module, f"{name}.{x.arg}", x.value, x if defaults.get(x.arg) == 0 else None
                    )
                    for x in keywords
                )
                return f"{record}({', '.join(map('{0.arg}={1}'.format, keywords, parts))})"
        return ast.unparse(node)

    @contextlib.contextmanager
    def set_to(self, values: Sequence[Any]) -> Iterator[None]:
        """Make the kernels read these values, one for each constant, within the block."""
        with contextlib.ExitStack() as restore:
            for name, holders, code in self._variables:
                value = eval(code, vars(holders[0]), {"_values": values})
                for module in holders:
                    restore.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
            yield

    def write(self, values: Sequence[float]) -> None:
        """Put the values in the source, to three digits. An optional constant that is 0 is left out."""
        pairs = sorted(zip(self._found, values, strict=True), key=lambda pair: _start(pair[0].node))
        for constant, value in reversed(pairs):  # so that an edit moves nothing that is still to come
            node, lines = constant.node, constant.path.read_bytes().splitlines(keepends=True)
            line = lines[node.lineno - 1]
            before, after = line[: node.col_offset], line[node.end_col_offset :]
            if value:
                label = f"{node.arg}=" if isinstance(node, ast.keyword) else ""
                line = before + f"{label}{rounded(value):g}".replace("e-0", "e-").encode() + after
            else:
                line = before + after.removeprefix(b",").lstrip(b" ")
            lines[node.lineno - 1] = line if line.strip() else b""
            constant.path.write_bytes(b"".join(lines))


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _start(node: ast.Constant | ast.keyword) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _assignments(path: Path) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name that the module assigns at its top level, with the expression."""
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(map(ast.unparse, targets), values, strict=True)
