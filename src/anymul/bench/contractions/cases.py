"""The contractions that are timed. Their forms are those of Springer and Bientinesi's TCCG benchmark."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from anymul.backends.base import Device
from anymul.core.contractions import equations, ordering
from anymul.core.contractions.equations import LETTERS, Equation
from anymul.core.contractions.pairs import Pair
from anymul.core.dtypes import DType
from anymul.core.problem import Problem, dense
from anymul.dispatch.pairwise import Arranged, Arranger

# Written for C order, so the last index of each tensor is contiguous.
FORMS = {
    "tensor x matrix": """adb,cd->cba acd,db->cba aebd,ce->dcba aced,eb->dcba dabe,ec->dcba
        dabfe,fc->edcba afbce,df->edcba dacfe,fb->edcba""",
    "orbital transform": "ae,dcbe->dcba be,dcea->dcba ce,deba->dcba",
    "CCSD": """ca,bc->ba dca,cbd->ba dac,bcd->ba dca,bd->cba cda,db->cba ceda,dbe->cba
        fbea,cedf->dcba dfae,cebf->dcba fbea,ecfd->dcba""",
    "CCSD(T)": "aged,cbfg->fedcba bged,cafg->fedcba cged,bafg->fedcba bgfd,caeg->fedcba",
}
_THIN = 24  # the free side of a tensor-times-matrix product's matrix
# The elements of the largest tensor, and the most multiplications.
_SCALES = {"cpu": (2**24, 2**33), "opencl": (2**22, 2**29), "cuda": (2**26, 2**38), "small": (2**13, 2**18)}
QUBITS = {"cpu": 24, "opencl": 20, "cuda": 28, "small": 10}


class Case(NamedTuple):
    group: str
    name: str
    equation: Equation
    shapes: tuple[tuple[int, ...], ...]

    @property
    def lengths(self) -> dict[int, int]:
        return self.equation.lengths(self.shapes)

    @property
    def result(self) -> tuple[int, ...]:
        return tuple(map(self.lengths.__getitem__, self.equation.output))

    def products(
        self, dtype: DType, device: Device, precision: str = "full", kernel: str | None = None
    ) -> Iterator[tuple[Equation, Arranged, Problem]]:
        """Yield each pairwise step on arrays in C order, with the product that a call would make of it."""
        lengths = self.lengths
        views = [dense(dtype, shape) for shape in self.shapes]
        for step in ordering.steps(self.equation, self.shapes, lengths, "auto"):
            taken = step.take(views)
            if len(taken) == 1:
                views.append(dense(dtype, tuple(lengths[label] for label in step.equation.output)))
                continue
            kernels = [each for each in device.kernels if kernel in (None, each.name)]
            arranger = Arranger(
                Pair(step.equation, taken[0], taken[1], device.long_axis), dtype, device, kernels
            )
            views.append(arranger.fastest_result())
            arranged = arranger.into(views[-1])
            a, b, c = arranged.views
            yield step.equation, arranged, arranged.folded(Problem(a, b, c, dtype, precision))[0]


def from_text(text: str, group: str = "") -> Case:
    """Return the case for text such as `ab,bc->ac:a=64,b=32,c=8`, or `ab,bc->ac:64` for equal lengths."""
    subscripts, _, sizes = text.partition(":")
    if not re.fullmatch(r"([a-zA-Z]=)?[1-9]\d*(,([a-zA-Z]=)?[1-9]\d*)*", sizes) or "." in subscripts:
        raise ValueError(f"{text!r} is not a contraction such as 'abc,cd->dba:64' or 'ab,bc->ac:64,c=8'")
    given = {name: int(n) for name, _, n in (size.rpartition("=") for size in sizes.split(","))}
    terms = subscripts.replace(" ", "").partition("->")[0].split(",")
    equation = equations.parse(subscripts, [*map(len, terms)])
    if "" not in given and (missing := set("".join(terms)) - set(given)):
        raise ValueError(f"{text!r} gives no length for {min(missing)!r}")
    shapes = tuple(tuple(given.get(x) or given[""] for x in term) for term in terms)
    return Case(group, text, equation, shapes)


def contractions(scale: str) -> list[Case]:
    """Return each form with the longest equal axes, in multiples of 4, that the scale allows."""
    (elements, work), cases = _SCALES[scale], []
    for group, forms in FORMS.items():
        for form in forms.split():
            (_, matrix), output = form.split("->")[0].split(","), form.split("->")[1]
            thin = [f"{x}={_THIN}" for x in matrix if x in output and group == "tensor x matrix"]
            sized = (from_text(",".join([f"{form}:{n}", *thin]), group) for n in itertools.count(4, 4))

            def fits(case: Case) -> bool:
                largest = max(map(math.prod, (*case.shapes, case.result)))
                return largest <= elements and math.prod(case.lengths.values()) <= work

            cases.append([next(sized), *itertools.takewhile(fits, sized)][-1])
    return cases


def gates(scale: str) -> list[Case]:
    """Return a two-qubit gate on each pair of a state's qubits. Qubit 0 is the contiguous axis."""
    count, cases = QUBITS[scale], []
    state, new = tuple(range(count))[::-1], (len(LETTERS) - 2, len(LETTERS) - 1)
    for pair in itertools.combinations(range(count), 2):
        output = tuple(new[pair.index(x)] if x in pair else x for x in state)
        equation = Equation((new + pair, state), output)
        cases.append(Case("gates", "qubits {} and {}".format(*pair), equation, ((2,) * 4, (2,) * count)))
    return cases
