"""Assembles a program's source: the definitions for one kind of problem, and then its passes.

A kernel is declared with `PARAMETERS`, and starts with `Problem p = PROBLEM`. Beside the functions of
`access` and `arithmetic`, it may then use:

    p.m, p.n, p.k, p.count       the sizes, and whatever further ones its pass asked for
    p.a.data, .row, .column      each array's first element and strides, in compute_units of `a_lane`
    select_matrix(&p, index)     moves every array on to one matrix of the batch
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anymul.backends.opencl.codegen import decoding, elements
from anymul.backends.opencl.codegen.access import Access
from anymul.backends.opencl.codegen.elements import c_type, parts
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import Encoding
from anymul.core.problem import Problem

_VARIABLE_BATCH_AXES = 3  # any more are compiled in, to stay within the limit on a kernel's arguments

_COMMON = """
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define KERNEL(group_size) kernel __attribute__((reqd_work_group_size(group_size, 1, 1))) void
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define CEILING(x, y) (((x) + (y) - 1) / (y))
// How many lanes of a vector that starts at `from` lie before `end`.
#define LANES(from, end) ((int)MIN((end) - (from), WIDTH))
// Unrolled, a GPU keeps the lanes in registers; for a CPU's many lanes, it only slows the compiler.
#if WIDTH <= 4
#define EACH_LANE(i, count) EACH(i, WIDTH) if (i < (count))
#else
#define EACH_LANE(i, count) for (int i = 0; i < (count); i++)
#endif
// PoCL ignores OpenCL's own hint.
#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(at) __builtin_prefetch((const void *)(size_t)(at))
#else
#define PREFETCH(at) prefetch(at, 1)
#endif
// Whether elements from row `top` on, and before column `end`, are left to a pass that mirrors the rest.
#define IS_SKIPPED(top, end) (UPPER_ONLY && (top) >= (end))
enum { ACROSS, DOWN, REPEATED };
// Unravel a flat index: return its coordinate along an axis of `length`, and divide that axis out.
INLINE long next_coordinate(counter *index, long length) {
    const counter digit = *index % (counter)length;
    *index /= (counter)length;
    return digit;
}"""
_SCALAR_ACCESS = """
#define vload(i, at) (at)[i]
#define vstore(x, i, at) ((at)[i] = (x))"""


def types_of(problem: Problem) -> set[DType]:
    """Every real type that the kernel touches."""
    program = [problem.epilogue.dtype] if problem.epilogue else []
    program += decoding.types_of(problem.b.dtype) if isinstance(problem.b.dtype, Encoding) else ()
    return {dtype.real for dtype in (problem.dtype, *program, *(view.dtype for view in problem.views))}


class Pass(NamedTuple):
    """One `kernel` function of a program, with its one-dimensional NDRange."""

    name: str
    items: int  # work-items, which the launch rounds up to whole work-groups
    group_size: int
    text: str
    constants: Mapping[str, object]  # become macros
    sizes: Mapping[str, int] = {}  # become fields of `Problem`


class Sizes(NamedTuple):
    """The integer fields of `Problem`."""

    given: dict[str, int]  # at launch
    fixed: dict[str, int]  # compiled in


@dataclass(frozen=True)
class ProgramSource:
    """The text of an OpenCL program, and the integers that its passes take at launch."""

    access: Access
    passes: Sequence[Pass]
    fixed: Collection[str]  # the sizes to compile in, such as "k" or "a.row"

    @property
    def problem(self) -> Problem:
        return self.access.problem

    @property
    def _axes(self) -> range:
        """The batch axes. A single matrix counts as a batch of one, so that they share a program."""
        return range(max(len(self.problem.batch), 1))

    @cached_property
    def sizes(self) -> Sizes:
        problem = self.problem
        sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "count": problem.count}
        sizes |= {name: size for step in self.passes for name, size in step.sizes.items()}
        sizes |= {f"batch{axis}": n for axis, n in enumerate(problem.batch) if axis}
        fixed = set(self.fixed)
        for name, view in self.access.arrays.items():
            strides = {f"batch{axis}": (*view.batch_strides, 0)[axis] for axis in self._axes}
            strides |= {"row": view.row_stride, "column": view.column_stride}
            if unit := self.access.unit_axis(name):
                strides[unit] = 1
                fixed.add(f"{name}.{unit}")
            sizes |= {f"{name}.{axis}": stride * parts(view.dtype) for axis, stride in strides.items()}
        if self.access.overreads:
            sizes |= {f"{name}_span": self.access.arrays[name].span[1] for name in "ab"}
        beyond = tuple(f"batch{axis}" for axis in self._axes[_VARIABLE_BATCH_AXES:])
        fixed |= {name for name in sizes if name.endswith(beyond)}
        return Sizes(
            {name: size for name, size in sizes.items() if name not in fixed},
            {name: size for name, size in sizes.items() if name in fixed},
        )

    def source(self) -> str:
        used, width = types_of(self.problem), self.access.width
        # A GPU divides 32-bit numbers several times faster.
        fits_32_bits = all(step.items + step.group_size < 2**31 for step in self.passes)
        constants: dict[str, object] = {
            "WIDTH": width,
            "UPPER_ONLY": 0,
            "counter": "uint" if fits_32_bits else "ulong",
        }
        constants |= {name: value for step in self.passes for name, value in step.constants.items()}
        pieces = [
            "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" * (dtypes.float64 in used),
            *(f"#define {name} {value}" for name, value in constants.items()),
            _COMMON,
            _SCALAR_ACCESS * (width == 1),
            *elements.functions(used),
            self.access.arithmetic.source(),
            self._problem(),
            *self.access.functions(),
            *(step.text for step in self.passes),
        ]
        text = "\n".join(filter(None, pieces)) + "\n"
        return re.sub(r"(?<=[a-z])N(?![a-zA-Z])", str(width) if width > 1 else "", text)

    def _problem(self) -> str:
        variable, fixed = self.sizes
        program = self.problem.epilogue
        lanes = {name: c_type(view.dtype) for name, view in self.access.arrays.items()}
        pointers = [(name, f"{name}.data", f"{name}_lane") for name in lanes]
        if "splits" in variable:
            pointers.insert(3, ("scratch", "scratch", "acc_lane"))
        scalars = {f"scalar{i}": c_type(program.dtype) for i in range(program.scalars)} if program else {}

        parameters = [f"long {_parameter(name)}" for name in variable]
        parameters += [f"global char *restrict {name}_buffer, long {name}_offset" for name, _, _ in pointers]
        parameters += [f"{lane} {_parameter(name)}" for name, lane in scalars.items()]
        values = {name: _parameter(name) for name in (*variable, *scalars)} | fixed
        values |= {
            field: f"(global {lane} *)({name}_buffer + {name}_offset)" for name, field, lane in pointers
        }

        ends = ["a", "b"] * self.access.overreads
        values |= {f"{x}_end": f"{x}_buffer + {x}_offset + {_parameter(x + '_span')}" for x in ends}

        batch = ", ".join(f"batch{axis}" for axis in self._axes)
        fields = [f"long {', '.join(name for name in (*variable, *fixed) if '.' not in name)};"]
        fields += [f"struct {{ global {x}_lane *data; long row, column, {batch}; }} {x};" for x in lanes]
        fields += ["global acc_lane *scratch;", *(f"{lane} {name};" for name, lane in scalars.items())]
        fields += [f"global char *{x}_end;" for x in ends]
        moves = []
        for axis in reversed(self._axes):
            moves.append(f"at = next_coordinate(&index, p->batch{axis});" if axis else "at = index;")
            moves += [f"p->{name}.data += at * p->{name}.batch{axis};" for name in lanes]
        newline, next_item = "\n    ", ", \\\n    "
        return f"""
{" ".join(f"typedef {lane} {name}_lane;" for name, lane in lanes.items())}
typedef struct {{
    {newline.join(fields)}
}} Problem;
#define PARAMETERS {next_item.join(parameters)}
#define PROBLEM {{{next_item.join(f".{field} = {value}" for field, value in values.items())}}}
INLINE void select_matrix(Problem *p, counter index) {{
    long at;
    {newline.join(moves)}
}}"""


def _parameter(field: str) -> str:
    return "given_" + field.replace(".", "_")
