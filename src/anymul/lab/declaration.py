"""Parses a kernel's declaration: comments such as `// anymul: block = TILE, TILE`."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from anymul.core import dtypes

_LINE = re.compile(r"\s*(?://|#)\s*anymul:(.*)")
_SETTINGS = {"entry": "matmul", "dtype": "float32", "result": "", "layout": "nn", "precision": "full"}
_FORMULAS = ("grid", "block", "shared", "zeroed", "options", "require")
_FUNCTIONS = {"cdiv": lambda x, y: -(-x // y), "min": min, "max": max, "range": range}
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.Tuple, ast.List, ast.Dict, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_MOST_VARIANTS = 10_000
SIZES = ("m", "n", "k")


class DeclaredFormula(NamedTuple):
    """Arithmetic in Python's syntax. It can name nothing but numbers, so a declaration runs no code."""

    text: str
    origin: str  # the file and line, for errors

    def fail(self, reason: object) -> ValueError:
        return ValueError(f"{self.origin}: in `{self.text}`: {reason}")

    def names(self) -> set[str]:
        try:
            nodes = list(ast.walk(ast.parse(self.text, mode="eval")))
        except SyntaxError as error:
            raise self.fail(error.msg) from None
        if not all(isinstance(node, _SYNTAX) for node in nodes):
            raise self.fail(f"only arithmetic, comparisons and {', '.join(_FUNCTIONS)} are allowed")
        return {node.id for node in nodes if isinstance(node, ast.Name)} - set(_FUNCTIONS)

    def check(self, known: Collection[str]) -> None:
        if unknown := sorted(self.names() - set(known)):
            raise self.fail(f"{unknown[0]} is not known here; it can use {', '.join(known) or 'numbers'}")

    def __call__(self, values: Mapping[str, int]) -> Any:
        try:
            return eval(self.text, {"__builtins__": {}, **_FUNCTIONS}, dict(values))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise self.fail(error) from None

    def integers(self, values: Mapping[str, int]) -> tuple[int, ...]:
        value = self(values)
        numbers = tuple(value) if isinstance(value, tuple | list | range) else (value,)
        if not numbers or not all(isinstance(number, int) for number in numbers):
            raise self.fail(f"it must give whole numbers, not {value!r}")
        return tuple(map(int, numbers))


@dataclass(frozen=True)
class KernelVariant:
    """One value for each tunable name."""

    values: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values)


@dataclass
class Declaration:
    path: Path
    settings: dict[str, str]
    formulas: dict[str, DeclaredFormula]
    requirements: list[DeclaredFormula]
    tunables: dict[str, tuple[int, ...]]

    @classmethod
    def read(cls, path: Path, source: str, overrides: Mapping[str, object]) -> Declaration:
        """Parse the comments in `source`. `overrides` are further lines, which come last."""
        declaration = cls(path, dict(_SETTINGS), {}, [], {})
        for number, line in enumerate(source.splitlines(), 1):
            if match := _LINE.match(line):
                name, _, text = match[1].partition("=")
                declaration._add(name.strip(), DeclaredFormula(text.strip(), f"{path}:{number}"))
        for name, value in overrides.items():
            declaration._add(name, DeclaredFormula(str(value), f"{path}, {name}="))
        for name, formula in (*declaration.formulas.items(), *(("", r) for r in declaration.requirements)):
            # Options go to the compiler, which runs before the sizes are known.
            formula.check([*declaration.tunables, *(() if name == "options" else SIZES)])
        if math.prod(map(len, declaration.tunables.values())) > _MOST_VARIANTS:
            raise ValueError(f"{path}: the tunable values make more than {_MOST_VARIANTS} variants")
        return declaration

    def _add(self, name: str, formula: DeclaredFormula) -> None:
        choices = {
            "dtype": dtypes.BY_NAME,
            "result": dtypes.BY_NAME,
            "layout": ["".join(letters) for n in (2, 3) for letters in itertools.product("nt", repeat=n)],
            "precision": ("full", "tf32"),
        }
        if name in choices and formula.text not in choices[name]:
            raise formula.fail(f"{name} must be one of {', '.join(choices[name])}")
        if name in _SETTINGS:
            self.settings[name] = formula.text
        elif name == "require":
            self.requirements.append(formula)
        elif name in _FORMULAS:
            self.formulas[name] = formula
        elif re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
            formula.check(())
            self.tunables[name] = tuple(dict.fromkeys(formula.integers({})))
        else:
            fields = ", ".join([*_SETTINGS, *_FORMULAS])
            raise ValueError(
                f"{formula.origin}: {name!r} is not one of {fields}, or a tunable name in capitals"
            )

    def variants(self) -> list[KernelVariant]:
        """Return the variants that meet those requirements which do not depend on the sizes."""
        every = itertools.product(*self.tunables.values())
        variants = [KernelVariant(tuple(zip(self.tunables, values, strict=True))) for values in every]
        general = [requirement for requirement in self.requirements if requirement.names().isdisjoint(SIZES)]
        return [v for v in variants if all(requirement(dict(v.values)) for requirement in general)]

    def value(self, name: str, values: Mapping[str, int], default: Any) -> Any:
        return self.formulas[name](values) if name in self.formulas else default

    def extent(self, name: str, values: Mapping[str, int]) -> tuple[int, int, int]:
        """Return the grid or the block, along x, y and z."""
        lengths = self.formulas[name].integers(values)
        if len(lengths) > 3 or min(lengths) < 1:
            raise self.formulas[name].fail(f"it must give one to three positive numbers, not {lengths}")
        x, y, z, *_ = *lengths, 1, 1
        return x, y, z
