"""The arithmetic of products whose rows must not affect each other: batch-invariant and grouped ones.

A batch-invariant product has one recipe, one main loop and one cut of K. Only its tile is left to choose.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.numerics.recipes import InlineBf16x6, Recipe

GRAIN = 256  # of a split-K slice: a multiple of every stage's K, and of every interval of promotion
_SLICE, _NARROW_SLICE = 2048, 32768  # the longest split-K slices, which bound the error of a sum
_LONGEST_INLINE = 8192  # past this, an unsplit float32 sum of BF16x6's stages loses too much
_HOPPERS = ("digits", "narrow", "tf32", "inline")  # the recipes for wgmma, the fastest first


def is_asked(problem: Problem) -> bool:
    return problem.batch_invariant or problem.ragged is not None


def row_by_row(found: Mapping[str, Recipe], problem: Problem, double_interval: int) -> dict[str, Recipe]:
    """Return the recipes without the decisions that they make for a whole tile, or a whole block of rows."""
    is_exact = problem.dtype.is_exact and not problem.ragged  # a group's tile may span two counts of slices
    kept = {key: recipe for key, recipe in found.items() if is_exact or not recipe.is_split}
    if isinstance(inline := kept.get("inline"), InlineBf16x6):
        kept["inline"] = replace(inline, by_element=True)
    if problem.dtype.real is dtypes.float64:
        kept["native"] = replace(kept["native"], interval=double_interval)
    return kept


def fixed_recipe(found: Mapping[str, Recipe], problem: Problem, card: Card) -> tuple[str, bool]:
    """Return the key of the one recipe to use, and whether the Hopper kernel runs it."""
    is_long = problem.ragged == "m" and problem.k > _LONGEST_INLINE
    skipped = "inline" if card.capability != 90 or is_long else None
    key = next(key for key in (*_HOPPERS, "widened", "native") if key in found and key != skipped)
    return key, card.capability == 90 and key in _HOPPERS


def splits(problem: Problem, recipe: Recipe, k: int) -> int:
    """Return the number of split-K slices, from K and the recipe alone."""
    if problem.ragged or problem.dtype.is_exact:
        return 1
    return ceil_div(k, _NARROW_SLICE if recipe.terms == 1 and recipe.primitive.itemsize <= 2 else _SLICE)
