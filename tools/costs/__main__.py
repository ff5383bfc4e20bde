"""The command line: `python -m tools.costs collect`."""

from __future__ import annotations

import argparse
from pathlib import Path

from anymul import backends
from tools.costs.collect import collect

parser = argparse.ArgumentParser("python -m tools.costs")
commands = parser.add_subparsers(required=True)
collecting = commands.add_parser("collect", help="time kernels on seeded shapes, and append to a CSV file")
collecting.add_argument("file", type=Path)
collecting.add_argument("--device", default="cuda")
collecting.add_argument("--seconds", type=float, default=75)
collecting.add_argument("--seed", type=int, default=0)
given = parser.parse_args()
device = backends.find(given.device)
print(f"{device.name}: {dict(collect(device, given.file, given.seconds, given.seed))}")
