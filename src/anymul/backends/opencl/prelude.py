"""The OpenCL C that comes before every kernel and ties it to one kind of problem.

A kernel is declared with `PARAMETERS`, and starts with `Problem p = PROBLEM`. It may then use:

    p.m, p.n, p.k, p.count       the sizes, and whatever further ones it asked for
    p.a.data, .row, .column      each array's first element and strides, in units of `a_lane`
    select_matrix(&p, index)     moves every array on to one matrix of the batch
    fetch_a(&p, at, way, count)  `count` elements ACROSS a row or DOWN a column, then zeros; or one, REPEATED
    values_a(stored)             what was fetched, ready to multiply; `read_a` takes both steps
    finish(&p, row, column, count, sum)  runs the epilogue on `count` sums along a row, and stores them
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anymul import dtypes
from anymul.backends.opencl import elements, epilogue
from anymul.backends.opencl.arithmetic import Arithmetic
from anymul.backends.opencl.elements import c_type, convert, parts
from anymul.dtypes import DType
from anymul.problem import ALIGNMENT, Problem, View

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
enum { ACROSS, DOWN, REPEATED };
// The last digit of `index` in the base `length`, which is then removed from it.
INLINE long take(counter *index, long length) {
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
    return {dtype.real for dtype in (problem.dtype, *program, *(view.dtype for view in problem.views))}


@dataclass(frozen=True)
class Prelude:
    problem: Problem
    arithmetic: Arithmetic
    width: int
    constants: Mapping[str, object]  # become macros
    further_sizes: Mapping[str, int]
    fixed: Collection[str]  # the sizes to compile in, such as "k" or "a.row"
    has_scratch: bool
    is_cpu: bool

    @property
    def arrays(self) -> dict[str, View]:
        names = ("a", "b", "c", *(f"extra{i}" for i in range(len(self.problem.extras))))
        return dict(zip(names, self.problem.views, strict=True))

    @property
    def _axes(self) -> range:
        """A single matrix counts as a batch of one, and shares its kernel."""
        return range(max(len(self.problem.batch), 1))

    @property
    def _overreads(self) -> bool:
        """A CPU reads part of a vector fastest by reading all of it, where that stays within the array."""
        return self.is_cpu and self.width > 1

    def sizes(self) -> tuple[dict[str, int], dict[str, int]]:
        """The integer fields of `Problem`: those passed at launch, and those compiled in."""
        problem = self.problem
        sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "count": problem.count, **self.further_sizes}
        sizes |= {f"batch{axis}": n for axis, n in enumerate(problem.batch) if axis}
        fixed = set(self.fixed)
        for name, view in self.arrays.items():
            strides = {f"batch{axis}": (*view.batch_strides, 0)[axis] for axis in self._axes}
            strides |= {"row": view.row_stride, "column": view.column_stride}
            if unit := unit_axis(view):
                strides[unit] = 1
                fixed.add(f"{name}.{unit}")
            sizes |= {f"{name}.{axis}": stride * parts(view.dtype) for axis, stride in strides.items()}
        if self._overreads:
            sizes |= {f"{name}_reach": self.arrays[name].span[1] for name in "ab"}
        beyond = tuple(f"batch{axis}" for axis in self._axes[_VARIABLE_BATCH_AXES:])
        fixed |= {name for name in sizes if name.endswith(beyond)}
        return (
            {name: size for name, size in sizes.items() if name not in fixed},
            {name: size for name, size in sizes.items() if name in fixed},
        )

    def source(self, kernels: str) -> str:
        used, program = types_of(self.problem), self.problem.epilogue
        has_own_erf = self.is_cpu and program is not None and program.dtype is dtypes.float32
        pieces = [
            "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" * (dtypes.float64 in used),
            *(f"#define {name} {value}" for name, value in {"WIDTH": self.width, **self.constants}.items()),
            _COMMON,
            _SCALAR_ACCESS * (self.width == 1),
            *elements.functions(used),
            self.arithmetic.source(),
            self._problem(),
            *(self._fetch(name, view) for name, view in self.arrays.items() if name != "c"),
            *map(self._values, "ab"),
            epilogue.ERF * has_own_erf,
            self._finish(),
            kernels,
        ]
        text = "\n".join(filter(None, pieces)) + "\n"
        return re.sub(r"(?<=[a-z])N(?![a-zA-Z])", str(self.width) if self.width > 1 else "", text)

    def _problem(self) -> str:
        variable, fixed = self.sizes()
        program = self.problem.epilogue
        lanes = {name: c_type(view.dtype) for name, view in self.arrays.items()}
        pointers = [(name, f"{name}.data", f"{name}_lane") for name in lanes]
        if self.has_scratch:
            pointers.insert(3, ("scratch", "scratch", "sum_lane"))
        scalars = {f"scalar{i}": c_type(program.dtype) for i in range(program.scalars)} if program else {}

        parameters = [f"long {_parameter(name)}" for name in variable]
        parameters += [f"global char *restrict {name}_buffer, long {name}_offset" for name, _, _ in pointers]
        parameters += [f"{lane} {_parameter(name)}" for name, lane in scalars.items()]
        values = {name: _parameter(name) for name in (*variable, *scalars)} | fixed
        values |= {
            field: f"(global {lane} *)({name}_buffer + {name}_offset)" for name, field, lane in pointers
        }

        ends = ["a", "b"] * self._overreads
        values |= {f"{x}_end": f"{x}_buffer + {x}_offset + {_parameter(x + '_reach')}" for x in ends}

        batch = ", ".join(f"batch{axis}" for axis in self._axes)
        fields = [f"long {', '.join(name for name in (*variable, *fixed) if '.' not in name)};"]
        fields += [f"struct {{ global {x}_lane *data; long row, column, {batch}; }} {x};" for x in lanes]
        fields += ["global sum_lane *scratch;", *(f"{lane} {name};" for name, lane in scalars.items())]
        fields += [f"global char *{x}_end;" for x in ends]
        moves = []
        for axis in reversed(self._axes):
            moves.append(f"at = take(&index, p->batch{axis});" if axis else "at = index;")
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

    def _is_aligned(self, view: View) -> bool:
        """A CPU loads any address as fast, and needs no variant for it."""
        return not self.is_cpu and is_aligned(view, self.width)

    def _fetch(self, name: str, view: View) -> str:
        lane = c_type(view.dtype)
        space = "OPERANDS" if name in ("a", "b") else "global"
        if view.dtype.is_complex and self.width > 1:
            whole = f"({lane}N)(vloadN(0, at).even, vloadN(0, at + WIDTH - 1).odd)"
        else:
            whole = f"*({space} const {lane}N *)at" if self._is_aligned(view) else "vloadN(0, at)"
        contiguous = {"column": "way == ACROSS", "row": "way == DOWN", None: "false"}[unit_axis(view)]
        masked = ""
        if self._overreads and name in ("a", "b"):
            masked = f"""
    if ({contiguous} && (global const char *)at + WIDTH * {view.dtype.itemsize} <= p->{name}_end)
        return ({lane}N){tuple(range(self.width))} < ({lane})max(count, 0) ? {whole} : ({lane}N)0;"""
        reads = ", ".join(f"lanes_{name}(p, at + {part}, way, count)" for part in range(parts(view.dtype)))
        return f"""
typedef struct {{ {lane}N part[{parts(view.dtype)}]; }} {name}_stored;
INLINE {lane}N lanes_{name}(const Problem *p, {space} const {lane} *at, int way, int count) {{
    if (way == REPEATED) return ({lane}N)*at;
    if ({contiguous} && count == WIDTH) return {whole};{masked}
    {lane} lanes[WIDTH] = {{0}};
    EACH_LANE(i, count) lanes[i] = at[i * (way == ACROSS ? p->{name}.column : p->{name}.row)];
    return vloadN(0, lanes);
}}
INLINE {name}_stored fetch_{name}(const Problem *p, {space} const {lane} *at, int way, int count) {{
    const {name}_stored stored = {{{{{reads}}}}};
    return stored;
}}"""

    def _values(self, name: str) -> str:
        view = self.arrays[name]
        stored = [f"stored.part[{part}]" for part in range(parts(view.dtype))]
        return f"""
INLINE values values_{name}({name}_stored stored) {{
    const values ready = {{{{{", ".join(self.arithmetic.operand(stored, view))}}}}};
    return ready;
}}
#define read_{name}(p, at, way, count) values_{name}(fetch_{name}(p, at, way, count))"""

    def _finish(self) -> str:
        c, program = self.problem.c, self.problem.epilogue
        results, dtype = self.arithmetic.result()
        statements = []
        if program:
            for name, view in list(self.arrays.items())[3:]:
                way = "ACROSS" if view.column_stride else "REPEATED"
                statements.append(
                    f"const {name}_stored {name} = fetch_{name}(p, CELL({name}), {way}, count);"
                )
            sums, sum_type = results, dtype

            def array_part(index: int, part: int) -> str:
                view = self.problem.extras[index]
                value = convert(f"extra{index}.part[{part}]", view.dtype, program.dtype)
                return f"-{value}" if part and view.conjugate else value

            steps, outputs = epilogue.emit(
                program, lambda part: convert(sums[part], sum_type, program.dtype), array_part
            )
            statements, results, dtype = statements + steps, list(outputs), program.dtype
        statements += [
            f"store(CELL(c) + {part}, p->c.column, count, {convert(result, dtype, c.dtype)});"
            for part, result in enumerate(results)
        ]
        lane, newline = c_type(c.dtype), "\n    "
        whole = f"*(global {lane}N *)at = x" if self._is_aligned(c) else "vstoreN(x, 0, at)"
        is_contiguous = unit_axis(c) == "column" and not c.dtype.is_complex
        return f"""
INLINE void store(global {lane} *at, long stride, int count, {lane}N x) {{
    if ({int(is_contiguous)} && count == WIDTH) {{
        {whole};
        return;
    }}
    {lane} lanes[WIDTH];
    vstoreN(x, 0, lanes);
    EACH_LANE(i, count) at[i * stride] = lanes[i];
}}
#define CELL(array) (p->array.data + row * p->array.row + column * p->array.column)
INLINE void finish(const Problem *p, long row, long column, int count, sums sum) {{
    {newline.join(statements)}
}}"""


def _parameter(field: str) -> str:
    return "given_" + field.replace(".", "_")


def unit_axis(view: View) -> str | None:
    """The axis along which a matrix is contiguous, if it has one."""
    if view.column_stride == 1:
        return "column"
    return "row" if view.row_stride == 1 else "column" if view.columns == 1 else None


def is_aligned(view: View, width: int) -> bool:
    """Whether every whole vector along the contiguous axis starts on a multiple of its size."""
    unit = unit_axis(view)
    across = (*view.batch_strides, view.row_stride if unit == "column" else view.column_stride)
    fits = view.aligned and width * view.dtype.itemsize <= ALIGNMENT
    return bool(unit and fits and all(stride % width == 0 for stride in across))
