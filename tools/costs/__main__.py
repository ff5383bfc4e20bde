"""The command line: `python -m tools.costs collect`, `score` or `fit`."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from anymul import backends
from anymul.backends.base import Device, Unavailable
from tools.costs import timings
from tools.costs.collect import collect
from tools.costs.constants import Constants
from tools.costs.fit import fit, held_out
from tools.costs.scores import score
from tools.costs.timings import Race

_FOLDS = 3


def _device(name: str) -> Device:
    return backends.find(name) if name.startswith(backends.KINDS) else backends.target(name)


def _report(races: Sequence[Race], models: Mapping[str, Sequence[Sequence[float]]]) -> None:
    """Print each model's score for each dtype, and for all."""
    groups = defaultdict(list)
    for i, race in enumerate(races):
        groups[race.sample.dtype].append(i)
    print(" " * 17, *(f"{name:>23}" for name in models))
    print(f"{'dtype':<10} shapes", *["  error   share   worst"] * len(models))
    for label, group in (*sorted(groups.items()), ("all", range(len(races)))):
        scores = (score([races[i] for i in group], [model[i] for i in group]) for model in models.values())
        print(f"{label:<10} {len(group):6}", *scores)


def _collect(given: argparse.Namespace) -> None:
    device = backends.find(given.device)
    print(f"timings of {device.name}: {dict(collect(device, given.file, given.seconds, given.seed))}")


def _score(given: argparse.Namespace) -> None:
    races = timings.read(given.file, _device(given.device))
    _report(races, {"today": [race.estimates() for race in races]})


def _fit(given: argparse.Namespace) -> None:
    races = timings.read(given.file, device := _device(given.device))
    if len(races) < _FOLDS:
        raise ValueError(
            f"a fit needs timings of {_FOLDS} shapes at least, and {given.file} has {len(races)}"
        )
    constants = Constants(f"anymul.backends.{device.kind}", given.names)
    today, unseen = [race.estimates() for race in races], held_out(races, constants, _FOLDS)
    values = fit(races, constants)
    for constant, value in zip(constants, values, strict=True):
        if value != constant.value:
            print(f"{constant.name}: {constant.value:g} -> {value or 'dropped'}")
    print(f"{len(values) - values.count(0)} of {len(values)} constants are kept")
    _report(races, {"today": today, "fitted, held out": unseen})
    if given.write:
        if score(races, unseen).share <= score(races, today).share:
            raise SystemExit("nothing was written: on held-out shapes the fit chooses no better")
        constants.write(values)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools.costs")
    commands = parser.add_subparsers(required=True)
    collecting = commands.add_parser(
        "collect", help="time kernels on seeded shapes, and append to a CSV file"
    )
    collecting.set_defaults(run=_collect)
    collecting.add_argument("file", type=Path)
    collecting.add_argument("--device", default="cuda")
    collecting.add_argument("--seconds", type=float, default=75)
    collecting.add_argument("--seed", type=int, default=0)
    scoring = commands.add_parser("score", help="compare today's estimates with timings")
    fitting = commands.add_parser(
        "fit", help="fit the constants to timings, and score them on held-out shapes"
    )
    for command, run in ((scoring, _score), (fitting, _fit)):
        command.set_defaults(run=run)
        command.add_argument("file", type=Path, nargs="?", default=timings.H100)
        command.add_argument("--device", default="sm_90", help="the device or architecture that was timed")
    fitting.add_argument("--names", default="COSTS$", help="a regular expression for the variables to fit")
    fitting.add_argument("--write", action="store_true", help="rewrite the source, if the fit chooses better")
    given = parser.parse_args(arguments)
    try:
        given.run(given)
    except (OSError, ValueError, Unavailable) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
