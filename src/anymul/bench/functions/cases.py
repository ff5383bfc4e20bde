"""The calls that are timed, each with the ways in which a user of each library would write it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

LIBRARIES = {"cpu": ("numpy", "torch", "jax", "jit", "dask"), "cuda": ("torch", "cupy", "jax", "jit")}
SCALES = ("tiny", "small", "medium", "large", "huge")
NOTICED_SECONDS = 50e-6  # a call that the user's own way ends sooner is left out of summaries
_SCALES = {"cpu": SCALES[:-1], "cuda": (SCALES[0], *SCALES[2:])}
_ANY = "numpy torch cupy jax jit dask"


class Race(NamedTuple):
    """Expressions of the operands `a` and `b`, in which `xp` is the array library's module."""

    operands: str  # a letter for each axis of each. The length of `m` is the one that may change
    sizes: str  # for each scale, the letters' lengths in alphabetical order
    ours: str  # or "", for the user's own expression under `accelerate()`
    theirs: Mapping[str, str]  # the libraries, by expression. The fastest counts
    dtype: str = "float32"


def _einsum(subscripts: str, sizes: str, dtype: str = "float32") -> Race:
    operands = subscripts.partition("->")[0]
    call = f"einsum({subscripts!r}, {', '.join('abc'[: operands.count(',') + 1])}"
    ways = {f"xp.{call})": _ANY.replace("numpy", ""), f"xp.{call}, optimize=True)": "numpy"}
    if len(set(operands) - {","}) < 4:  # NumPy's plain loops would take minutes over more
        ways[f"xp.{call})"] = _ANY
    return Race(operands, sizes, f"anymul.{call})", ways, dtype)


def _unchanged(race: Race, text: str = "") -> Race:
    return race._replace(ours="", theirs={text or next(iter(race.theirs)): "numpy cupy"})


_PRODUCT = "7,6,5 37,50,29 190,310,230 700,1100,900 3000,4100,3500"
_POINTS = "3,9,7 12,110,90 40,700,500 100,2100,3000 200,9000,20000"
_TERMS = "7,6,5 37,50,29 90,150,130 210,310,290 500,900,700"
_LAYER = "32,2,16 256,3,192 1024,5,768 3072,40,2304 7168,24,5120"
_EXPERTS = "3,8,10,6 6,32,150,48 12,192,700,320 24,640,2500,896 48,2560,9000,1280"
_SQUARES = "(a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T"
_SUMS = "a[:, :, None] + b"

_TENSORDOT = "tensordot(a, b, ([1], [0]))"
_tensordot = Race(
    "mkj,kn",
    "3,4,5,6 9,14,20,11 30,44,70,26 90,140,200,60 300,420,400,130",
    f"anymul.{_TENSORDOT}",
    {f"xp.{_TENSORDOT}": _ANY},
)
_attention = _einsum(
    "bmhd,bnhd->bhmn", "1,4,2,5,6 2,16,3,20,24 3,32,6,90,110 4,64,10,300,340 12,64,20,900,1000"
)
_product = Race("mk,kn", _PRODUCT, "anymul.matmul(a, b)", {"a @ b": "jax jit"})

RACES = {
    "einsum product": _einsum("mk,nk->mn", _PRODUCT),
    "einsum attention": _attention,
    "einsum transform": _einsum(
        "mqrs,qj->mjrs", "3,4,3,4,3 7,9,8,9,10 18,22,20,23,21 40,52,44,50,46 70,90,84,94,86", "float64"
    ),
    "einsum chain": _einsum(
        "mk,kj,jn->mn", "4,7,6,5 31,37,50,29 150,190,310,230 500,700,1100,300 2000,3000,4100,1500", "float64"
    ),
    "einsum stack": _einsum("mij,mj->mi", "3,3,10 3,3,900 4,4,30000 5,5,400000 6,6,3000000", "float64"),
    "einsum rows": _einsum("mk,mk->m", "5,9 40,300 90,4000 200,30000 500,200000"),
    "einsum columns": _einsum("mk,mk->k", "5,9 40,300 500,700 2100,3000 9000,11000"),
    "einsum trace": _einsum("mk,km->", "5,9 90,110 500,700 2100,3000 9000,11000", "float64"),
    "einsum outer": _einsum("mi,mj->mij", "3,4,5 7,9,100 20,24,700 40,50,4000 60,70,30000"),
    "einsum elementwise": _einsum("mk,k->mk", "5,9 40,300 500,700 2100,3000 9000,11000"),
    "tensordot": _tensordot,
    "tensordot complex": _tensordot._replace(dtype="complex128"),
    "product": _product,
    "accelerate float32": _unchanged(_product),
    "accelerate float64": _unchanged(_product._replace(dtype="float64")),
    "accelerate int32": _unchanged(_product._replace(dtype="int32", sizes=_TERMS), "a.dot(b)"),
    "accelerate vector": _unchanged(
        _product._replace(operands="mk,k", sizes="5,9 40,300 500,700 2100,3000 9000,11000")
    ),
    "accelerate stack": _unchanged(
        _product._replace(operands="mij,mjj", sizes="3,3,10 3,3,900 4,4,30000 9,9,100000 12,12,500000")
    ),
    "accelerate einsum": _unchanged(_attention),
    "accelerate tensordot": _unchanged(_tensordot),
    "cdist": Race(
        "md,nd",
        _POINTS,
        "anymul.cdist(a, b)",
        {
            "scipy.spatial.distance.cdist(a, b)": "numpy",
            "xp.cdist(a, b)": "torch",
            f"xp.sqrt(abs({_SQUARES}))": "numpy cupy jax jit dask",
        },
    ),
    "cdist cosine": Race(
        "md,nd",
        _POINTS,
        "anymul.cdist(a, b, 'cosine')",
        {"1 - (a / (a * a).sum(1)[:, None] ** 0.5) @ (b / (b * b).sum(1)[:, None] ** 0.5).T": _ANY},
    ),
    "cdist cityblock": Race(
        "md,nd",
        _TERMS,
        "anymul.cdist(a, b, 'cityblock')",
        {
            "scipy.spatial.distance.cdist(a, b, 'cityblock')": "numpy",
            "xp.cdist(a, b, 1)": "torch",
            "abs(a[:, None] - b).sum(2)": "cupy jax jit dask",
        },
    ),
    "nearest": Race(
        "md,nd",
        _POINTS,
        "anymul.nearest(a, b)[0][:, 0]",
        {"xp.cdist(a, b).min(1)[0]": "torch", f"least({_SQUARES}, 1)[:, 0] ** 0.5": "numpy cupy jax jit"},
    ),
    "nearest five": Race(
        "md,nd",
        _POINTS,
        "anymul.nearest(a, b, 5)[0]",
        {
            "xp.cdist(a, b).topk(5, largest=False)[0]": "torch",
            f"least({_SQUARES}, 5) ** 0.5": "numpy cupy jax jit",
        },
    ),
    "min_plus": Race(
        "mk,kn",
        _TERMS,
        "anymul.matmul(a, b, semiring='min_plus')",
        {f"({_SUMS}).amin(1)": "torch", f"({_SUMS}).min(1)": _ANY.replace("torch", "")},
    ),
    "log": Race(
        "mk,kn",
        _TERMS,
        "anymul.matmul(a, b, semiring='log')",
        {
            f"scipy.special.logsumexp({_SUMS}, 1)": "numpy",
            f"({_SUMS}).logsumexp(1)": "torch",
            f"xp.logaddexp.reduce({_SUMS}, 1)": "jax jit",
            f"xp.log(xp.exp({_SUMS}).sum(1))": "cupy",
        },
    ),
    "quantised float32": Race(
        "mk,nk", _LAYER, "anymul.linear(a, int4)", {"a @ b.T": _ANY.replace("dask", "")}
    ),
    "quantised bfloat16": Race(
        "mk,nk", _LAYER, "anymul.linear(a, int4)", {"a @ b.T": "torch jax jit"}, "bfloat16"
    ),
    "grouped": Race(
        "mk,gkn",
        _EXPERTS,
        "anymul.grouped_matmul(a, b, offsets)",
        {
            "xp.concatenate([a[i:j] @ each for i, j, each in zip(starts, ends, b)])": "numpy torch cupy",
            "jax.lax.ragged_dot(a, b, xp.diff(offsets, prepend=0), 'highest')": "jax jit",
        },
    ),
    "invariant": Race(
        "mk,nk", _LAYER, "anymul.linear(a, b, batch_invariant=True)", {"a @ b.T": _ANY.replace("dask", "")}
    ),
}


class Case(NamedTuple):
    name: str
    library: str
    scale: str
    is_changing: bool

    def __str__(self) -> str:
        return f"{self.name}, {self.library}, {self.scale}{', changing' * self.is_changing}"

    @property
    def race(self) -> Race:
        return RACES[self.name]

    @property
    def lengths(self) -> dict[str, int]:
        letters, sizes = (
            sorted(set(self.race.operands) - {","}),
            self.race.sizes.split()[SCALES.index(self.scale)],
        )
        return dict(zip(letters, map(int, sizes.split(",")), strict=True))

    @property
    def theirs(self) -> list[str]:
        return [text for text, libraries in self.race.theirs.items() if self.library in libraries.split()]


def cases(kind: str) -> Iterator[Case]:
    """Yield a device's cases. JAX compiles for each shape, and Dask is for large arrays: they get fewer."""
    for name in RACES:
        for library in LIBRARIES[kind]:
            for scale in _SCALES[kind][-1:] if library == "dask" else _SCALES[kind]:
                changes = scale in ("medium", "large") and library in ("numpy", "torch", "cupy")
                found = (Case(name, library, scale, x) for x in (False, True)[: 1 + changes])
                yield from (case for case in found if case.theirs)
