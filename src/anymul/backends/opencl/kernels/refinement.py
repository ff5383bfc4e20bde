"""Single elements of a product, and the search for each row's nearest columns. A work-item takes one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyopencl as cl

from anymul.backends.base import Launch, require
from anymul.backends.opencl.codegen import epilogue
from anymul.backends.opencl.codegen.access import Access
from anymul.backends.opencl.codegen.arithmetic import Folded
from anymul.backends.opencl.codegen.program import Pass, ProgramSource, types_of
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.kernels.base import launch_of
from anymul.backends.opencl.runtime.pyopencl_internals import replace_events
from anymul.backends.refinement import SEARCH_SCALARS, Formula, PanelRefiner, Search
from anymul.core.dtypes import float64
from anymul.core.epilogue.program import Program
from anymul.core.operands import Slot
from anymul.core.problem import Problem
from anymul.core.symbolic import deferred

_FOLD = """
    known[{place}] = {identity};
    for (long first = 0; first < p->k; first += chain) {{
        acc_lane sum = {identity};
        for (long k = first; k < MIN(first + chain, p->k); k++) {{
            const fragment left = read_a(p, a + k * p->a.column, REPEATED, 1);
            const fragment right = read_b(p, b + k * p->b.row, REPEATED, 1);
            known[0] = left.part[0], known[1] = right.part[0];
            sum = {add}(sum, {term}(multiply_terms(left.part[0], right.part[0]), known));
        }}
        known[{place}] = {add}(known[{place}], sum);
    }}"""

_RECOMPUTE = """
KERNEL(GROUP) recompute(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long column = next_coordinate(&index, p.n), row = next_coordinate(&index, p.m);
    if (index >= p.count) return;
    select_matrix(&p, index);
    global c_lane *at = p.c.data + row * p.c.row + column * p.c.column;
    if (EVERYTHING || *at != *at)
        *at = evaluate(&p, p.a.data + row * p.a.row, p.b.data + column * p.b.column);
}"""

_SELECT = """
// Whether the first neighbour is the farther. NaN is farthest, and of equals the higher index.
INLINE bool ranks_after(acc_lane x, long i, acc_lane y, long j) {
    return x > y || (x != x && (y == y || i > j)) || (x == y && i > j);
}

// A row's nearest columns so far are a binary heap, with the farthest on top.
INLINE void replace_top(global acc_lane *far, global extra1_lane *at, long size, acc_lane distance,
                        long index) {
    long hole = 0;
    for (long child = 1; child < size; hole = child, child = 2 * child + 1) {
        child += child + 1 < size && ranks_after(far[child + 1], at[child + 1], far[child], at[child]);
        if (!ranks_after(far[child], at[child], distance, index)) break;
        far[hole] = far[child], at[hole] = at[child];
    }
    far[hole] = distance, at[hole] = index;
}

KERNEL(GROUP) select_nearest(PARAMETERS) {
    Problem p = PROBLEM;
    const long row = get_global_id(0), first = p.scalar0;
    if (row >= p.m) return;
    global acc_lane *far = p.extra0.data + row * p.extra0.row;
    global extra1_lane *at = p.extra1.data + row * p.extra1.row;
    const acc_lane known[] = {0, 0, p.k};
    for (long place = 0; first == 0 && place < p.neighbours; place++) far[place] = NAN, at[place] = NO_INDEX;
    acc_lane limit = threshold(far[0], known);
    for (long column = 0; column < p.n; column++) {
        if (p.c.data[row * p.c.row + column] >= limit) continue;
        const acc_lane distance = evaluate(&p, p.a.data + row * p.a.row, p.b.data + column * p.b.column);
        if (!ranks_after(far[0], at[0], distance, first + column)) continue;
        replace_top(far, at, p.neighbours, distance, first + column);
        limit = threshold(far[0], known);
    }
    for (long size = p.neighbours - 1; p.scalar1 && size > 0; size--) {
        const acc_lane distance = far[size];
        const long index = at[size];
        far[size] = far[0], at[size] = at[0];
        replace_top(far, at, size, distance, index);
    }
}"""


class OpenCLRefiner(PanelRefiner):
    def __init__(self, handle: cl.Device, hardware: Hardware) -> None:
        self.handle, self.hardware = handle, hardware
        self.bounds_bytes = min(
            self.bounds_bytes if hardware.is_cpu else 256 << 20, hardware.allocation_limit // 2
        )

    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Launch:
        items = problem.count * problem.m * problem.n
        return self._build(
            problem, formula, "recompute", items, _RECOMPUTE, {"EVERYTHING": int(everything)}, {}
        )

    def select(self, search: Search) -> Launch:
        problem, indices = replace(search.problem, epilogue=SEARCH_SCALARS), search.problem.extras[1]
        text = _function("threshold", search.threshold) + _SELECT
        constants, sizes = {"NO_INDEX": f"{indices.dtype.limits.max}L"}, {"neighbours": indices.columns}
        return _marking_extras(
            self._build(problem, search.formula, "select_nearest", problem.m, text, constants, sizes)
        )

    def _build(
        self,
        problem: Problem,
        formula: Formula,
        name: str,
        items: int,
        text: str,
        constants: dict[str, Any],
        sizes: dict[str, int],
    ) -> Launch:
        hardware, dtype = self.hardware, formula.result.dtype
        require(
            hardware.has_float64 or float64 not in types_of(problem), f"{self.handle.name} has no float64"
        )
        group = hardware.group_size(4 if hardware.is_cpu else 64)
        constants = {"GROUP": group, "OPERANDS": "global", **constants}
        arithmetic = Folded(dtype, formula.multiply, "add", 0, formula.element)
        access = Access(problem, arithmetic, 1, hardware.is_cpu, {}, ("a", "b", "c", "extra0", "extra1"))
        passes = [Pass(name, items, group, _evaluation("evaluate", formula) + text, constants, sizes)]
        return launch_of(self.handle, ProgramSource(access, passes, ()))


@deferred
def _marking_extras(launch: Launch) -> Launch:
    """Return the launch, after which the extras too must wait for it. A launch marks only C as written."""

    def marked(queue: cl.CommandQueue, *slots: Any) -> None:
        launch(queue, *slots)
        events = slots[Slot.EXTRAS].events
        replace_events(events, len(events), slots[Slot.C].events[-1])

    return marked


def _function(name: str, program: Program) -> str:
    statements, (value,) = epilogue.emit(program, lambda part: "term", lambda index, part: f"known[{index}]")
    body = "\n    ".join([*statements, f"return {value};"])
    return f"\nINLINE acc_lane {name}(acc_lane term, const acc_lane *known) {{\n    {body}\n}}"


def _evaluation(name: str, formula: Formula) -> str:
    """Return the function that gives the formula's value. Sums have two levels of about equal length."""
    functions = [_function(f"{name}_result", formula.result)]
    folds, result = [], "value"
    for place, fold in enumerate(formula.folds, 3):
        functions.append(_function(term := f"{name}_term{place}", fold.term))
        identity = "0" if fold.add == "add" else "-INFINITY"
        folds.append(_FOLD.format(place=place, identity=identity, add=f"{fold.add}_of", term=term))
    if formula.fallback:
        functions.append(_evaluation(f"{name}_again", formula.fallback))
        result = f"value == value ? value : {name}_again(p, a, b)"
    return f"""{"".join(functions)}
INLINE acc_lane {name}(const Problem *p, global const a_lane *a, global const b_lane *b) {{
    acc_lane known[{3 + len(folds)}] = {{0, 0, p->k}};
    const long chain = 1L << (65 - clz(p->k)) / 2;{"".join(folds)}
    const acc_lane value = {name}_result(0, known);
    return {result};
}}"""
