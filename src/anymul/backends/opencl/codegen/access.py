"""Generates the OpenCL C that loads a problem's operands and stores its result.

fetch_a(&p, at, way, count)     loads `count` elements ACROSS a row or DOWN a column, and pads with zeros;
                                or loads one element, REPEATED in every lane
fragment_a(stored)              converts what was loaded for `multiply_add`; `read_a` takes both steps
read_b_along_k(&p, column, k, count)   reads down a column of B from its start, and decodes a quantised one
epilogue_store(&p, row, column, count, sum)   runs the epilogue on `count` elements of a row, and stores them
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anymul.backends.opencl.codegen import decoding, epilogue
from anymul.backends.opencl.codegen.arithmetic import Arithmetic
from anymul.backends.opencl.codegen.elements import c_type, convert, parts
from anymul.core import dtypes
from anymul.core.encoding import Encoding
from anymul.core.problem import ALIGNMENT, Problem, View
from anymul.core.symbolic import gcd

_ALONG_K = """
#define read_b_along_k(p, column, k, count) read_b(p, (column) + (k) * (p)->b.row, DOWN, count)"""
_STORE_PAIRS = """
INLINE void store_pairs(global c_lane *at, int count, c_vector real, c_vector imaginary) {
    c_vector low, high;
    low.even = real.lo, low.odd = imaginary.lo;
    high.even = real.hi, high.odd = imaginary.hi;
    store(at, 1, MIN(2 * count, WIDTH), low);
    store(at + WIDTH, 1, 2 * count - WIDTH, high);
}"""


@dataclass(frozen=True)
class Access:
    """The loads and stores of one problem, at one vector width."""

    problem: Problem
    arithmetic: Arithmetic
    width: int
    is_cpu: bool
    vector_axes: Mapping[str, str]  # along which the kernel loads vectors of "a" and of "b", if it does
    generic: Collection[str] = ()  # arrays whose layout is not compiled in, so that one program serves all

    @property
    def arrays(self) -> dict[str, View]:
        names = ("a", "b", "c", *(f"extra{i}" for i in range(len(self.problem.extras))))
        return dict(zip(names, self.problem.views, strict=True))

    @property
    def overreads(self) -> bool:
        """Whether a partial vector is loaded whole and then masked, which is fastest on a CPU.

        It is done only where the whole vector lies within the array.
        """
        return self.is_cpu and self.width > 1

    def functions(self) -> list[str]:
        program = self.problem.epilogue
        has_own_erf = self.is_cpu and program is not None and program.dtype is dtypes.float32
        fetches = [self._fetch(name, view) for name, view in self.arrays.items() if name != "c"]
        if isinstance(encoding := self.problem.b.dtype, Encoding):
            b = decoding.reader(encoding, self.problem.dtype, self.width)
        else:
            b = self._fragment("b") + _ALONG_K
        return [*fetches, self._fragment("a"), b, epilogue.ERF * has_own_erf, self._epilogue_store()]

    def unit_axis(self, name: str) -> str | None:
        """Return the axis along which the program knows an array to be contiguous."""
        return None if name in self.generic else unit_axis(self.arrays[name])

    def _is_aligned(self, name: str) -> bool:
        """Whether to use aligned vector loads and stores. A CPU gains nothing from them."""
        axis = self.vector_axes.get(name) if name in ("a", "b") else "column"
        has_vectors = self.width > 1 and axis is not None and axis == self.unit_axis(name)
        return not self.is_cpu and has_vectors and is_aligned(self.arrays[name], self.width)

    def _fetch(self, name: str, view: View) -> str:
        lane = c_type(view.dtype)
        space = "OPERANDS" if name in ("a", "b") else "global"
        if view.dtype.is_complex and self.width > 1:
            whole = f"({lane}N)(vloadN(0, at).even, vloadN(0, at + WIDTH - 1).odd)"
        else:
            whole = f"*({space} const {lane}N *)at" if self._is_aligned(name) else "vloadN(0, at)"
        contiguous = {"column": "way == ACROSS", "row": "way == DOWN", None: "false"}[self.unit_axis(name)]
        masked = ""
        if self.overreads and name in ("a", "b"):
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

    def _fragment(self, name: str) -> str:
        view = self.arrays[name]
        stored = [f"stored.part[{part}]" for part in range(parts(view.dtype))]
        return f"""
INLINE fragment fragment_{name}({name}_stored stored) {{
    const fragment ready = {{{{{", ".join(self.arithmetic.operand(stored, view))}}}}};
    return ready;
}}
#define read_{name}(p, at, way, count) fragment_{name}(fetch_{name}(p, at, way, count))"""

    def _epilogue_store(self) -> str:
        c, program = self.problem.c, self.problem.epilogue
        results, dtype = self.arithmetic.result()
        statements = []
        if program:
            for name, view in list(self.arrays.items())[3:]:
                way = "ACROSS" if name in self.generic or view.column_stride else "REPEATED"
                statements.append(
                    f"const {name}_stored {name} = fetch_{name}(p, ELEMENT({name}), {way}, count);"
                )
            sum_parts, sum_type = results, dtype

            def array_part(index: int, part: int) -> str:
                view = self.problem.extras[index]
                value = convert(f"extra{index}.part[{part}]", view.dtype, program.dtype)
                return f"-{value}" if part and view.conjugate else value

            steps, outputs = epilogue.emit(
                program, lambda part: convert(sum_parts[part], sum_type, program.dtype), array_part
            )
            statements, results, dtype = statements + steps, list(outputs), program.dtype
        lane, newline = c_type(c.dtype), "\n    "
        stored = [convert(result, dtype, c.dtype) for result in results]
        interleaves = (
            c.dtype.is_complex and self.is_cpu and self.width > 1 and self.unit_axis("c") == "column"
        )
        if interleaves:
            statements.append(f"store_pairs(ELEMENT(c), count, {', '.join(stored)});")
        else:
            statements += [f"store(ELEMENT(c) + {i}, p->c.column, count, {x});" for i, x in enumerate(stored)]
        whole = f"*(global {lane}N *)at = x" if self._is_aligned("c") else "vstoreN(x, 0, at)"
        is_contiguous = interleaves or (self.unit_axis("c") == "column" and not c.dtype.is_complex)
        return f"""
typedef {lane}N c_vector;
INLINE void store(global {lane} *at, long stride, int count, c_vector x) {{
    if ({int(is_contiguous)} && count == WIDTH) {{
        {whole};
        return;
    }}
    {lane} lanes[WIDTH];
    vstoreN(x, 0, lanes);
    EACH_LANE(i, count) at[i * stride] = lanes[i];
}}{_STORE_PAIRS * interleaves}
#define ELEMENT(array) (p->array.data + row * p->array.row + column * p->array.column)
INLINE void epilogue_store(const Problem *p, long row, long column, int count, accumulator sum) {{
    {newline.join(statements)}
}}"""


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
    return bool(unit and fits and gcd(width, *across) == width)
