"""The arithmetic of products whose rows must not affect each other: batch-invariant and grouped ones.

A batch-invariant product has one recipe, one main loop and one cut of K into spans. What is left to choose is
its tile, and whether one block sums all the spans or each is a split-K slice.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.numerics import recipes
from anymul.numerics.recipes import InlineBf16x6, Recipe

_SPAN, _NARROW_SPAN = 2048, 8192  # they bound the error of a sum that no split-K shortens
MOST_SPANS = 32  # that are added one after another. Of more, split-K's reduction makes a tree
_NARROW_INTERVAL = 128  # the tensor cores' truncation then costs about 8u
_SHORT_K = 512  # which cuBLAS does not cut
_LEAST_SIDE = 256  # past this N and K, FP16x3 repays its packing pass and its guard
_HOPPERS = ("digits", "promoted", "narrow", "tf32", "inline_pairs", "inline")  # for wgmma, the best first


def is_asked(problem: Problem) -> bool:
    return problem.batch_invariant or problem.ragged is not None


def row_by_row(found: Mapping[str, Recipe], problem: Problem, card: Card) -> dict[str, Recipe]:
    """Return the recipes without the decisions that they make for a whole tile, or a whole block of rows."""
    if problem.dtype.is_exact:  # a group's tile may meet two counts of slices
        return {key: recipe for key, recipe in found.items() if not (problem.ragged and recipe.is_split)}
    kept = {key: recipe for key, recipe in found.items() if not recipe.is_split}
    if isinstance(inline := kept.get("inline"), InlineBf16x6):
        kept["inline"] = replace(inline, by_element=True, commutes=problem.batch_invariant)
        if card.capability == 90 and problem.dtype is dtypes.float32 and problem.ragged != "k":
            kept["inline_pairs"] = recipes.INLINE_FP16X3
    if "narrow" in kept and not kept["narrow"].interval:
        name = f"{kept['narrow'].name}, promoted after every {_NARROW_INTERVAL}"
        kept["promoted"] = replace(kept["narrow"], name=name, interval=_NARROW_INTERVAL)
    if problem.dtype.is_complex and problem.batch_invariant:
        kept = {key: replace(kept[key], commutes=True) for key in ("native", "widened") if key in kept}
    return {key: replace(x, span=_NARROW_SPAN if key == "narrow" else _SPAN) for key, x in kept.items()}


def usable(found: Mapping[str, Recipe], problem: Problem) -> dict[str, Recipe]:
    """Return the recipes that suit the problem's N and K. Its panels keep the recipe of the whole."""
    is_large = problem.n > _LEAST_SIDE and problem.k > _LEAST_SIDE
    unsuited = {"narrow" if "promoted" in found and _is_slender(problem) else "promoted"}
    unsuited.add("inline" if is_large and "inline_pairs" in found else "inline_pairs")
    return {key: recipe for key, recipe in found.items() if key not in unsuited}


def _is_slender(problem: Problem) -> bool:
    """Whether K is long beside the result. cuBLAS then cuts it into slices, whose errors are small."""
    if problem.k <= _SHORT_K:
        return False
    if problem.ragged == "k":
        return problem.m * problem.n < 2**20
    return problem.n <= _LEAST_SIDE or problem.k >= 8 * problem.n


def fixed_recipe(found: Mapping[str, Recipe], problem: Problem, card: Card) -> tuple[str, bool]:
    """Return the key of the one recipe to use, and whether the Hopper kernel runs it."""
    suited, skipped = usable(found, problem), None if card.capability == 90 else "inline"
    key = next(key for key in (*_HOPPERS, "widened", "native") if key in suited and key != skipped)
    return key, card.capability == 90 and key in _HOPPERS


def splits(problem: Problem, recipe: Recipe, k: int, is_wanted: bool) -> int:
    """Return a batch-invariant product's number of split-K slices: one, or else one for each span."""
    spans = -(-k // recipe.span) if recipe.span and not problem.ragged else 1
    return spans if is_wanted or spans > MOST_SPANS else 1
