"""`anymul bench`."""

import json
import os
import re
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from anymul import timing
from anymul.cli import products
from anymul.cli.targets import contractions, distances, functions, programs, quantized
from anymul.cli.targets.contractions import CONTRACTIONS, GATES
from anymul.cli.targets.distances import DISTANCES
from anymul.cli.targets.functions import FUNCTIONS
from anymul.cli.targets.programs import (
    ACCELERATE,
    GROUPED,
    INVARIANT,
    JIT,
    NEW_SHAPES,
    PROGRAMS,
    REWRITTEN,
    STEPS,
)
from anymul.cli.targets.quantized import QUANTIZED

if TYPE_CHECKING:
    from anymul.bench.runner import Result


class Format(StrEnum):
    table = "table"
    plain = "plain"
    summary = "summary"
    worst = "worst"


TARGETS = f"""{products.TARGETS} With none, the device's suites are listed. Or, alone: `{PROGRAMS}` for whole
PyTorch programs, `{NEW_SHAPES}` for the host's time on a shape's first call, `{ACCELERATE}` for unchanged
NumPy or CuPy code, `{JIT}` for JAX's, `{REWRITTEN}` for expressions as one call,
`{QUANTIZED}` for quantised weights, `{DISTANCES}` for
neighbours and semirings, or `{FUNCTIONS}` for each function through each library. Or tensor contractions:
`{CONTRACTIONS}`, `{GATES}`, and any such as 'abc,cd->dba:64,d=24'."""
DATA = f"A list of data families, or for `{DISTANCES}` a .npy file of points."
ONLY = "A regex on group and product, or a list of programs."
STEP_COUNT = f"Of a program ({STEPS[PROGRAMS]}), or new sizes for each of M, N and K ({STEPS[NEW_SHAPES]})."
JOBS = "Programs that start, and run from an empty cache, at once."
FRESH = f"For {PROGRAMS} and {NEW_SHAPES}"
SHARED_OPTIONS = {"targets", "device", "seed", "json_path"}
OWN_OPTIONS = {
    PROGRAMS: {"steps", "cache", "timeout", "jobs", "small", "only"},
    NEW_SHAPES: {"steps", "cache", "timeout"},
    ACCELERATE: {"only", "budget", "small"},
    JIT: {"only", "budget", "small"},
    REWRITTEN: {"only", "budget", "small"},
    QUANTIZED: {"only", "kernel", "budget", "small", "rows"},
    DISTANCES: {"data", "only", "budget", "small", "peers"},
    FUNCTIONS: {"only", "budget"},
    GROUPED: {"only", "budget", "small"},
    INVARIANT: {"only", "budget", "small"},
    CONTRACTIONS: {"dtype", "only", "sample", "budget", "limit", "small", "order"},
}
CALLS = "A list of matmul, plan, gemm, linear, accelerate."
CHOICE, INTERFACES, OUTPUT = products.CHOICE, "Interfaces", "Output"
TABLE_WIDTH = 120  # in fewer columns the table's figures would be folded


def bench(
    context: typer.Context,
    targets: Annotated[list[str] | None, Argument(help=TARGETS, show_default=False)] = None,
    device: products.DeviceName = None,
    dtype: products.DTypes = "float32",
    layout: products.Layouts = "nn",
    data: Annotated[str, Option(help=DATA, rich_help_panel=products.SHAPES)] = "normal",
    into: products.Into = None,
    modulus: products.Modulus = None,
    rows: products.Rows = products.DECODING_ROWS,
    only: Annotated[str, Option(help=ONLY, rich_help_panel=CHOICE)] = "",
    sample: products.Sample = None,
    near: Annotated[int, Option(min=0, help="Move sizes by multiples of this.", rich_help_panel=CHOICE)] = 0,
    seed: products.Seed = 0,
    arrays: Annotated[str, Option(help="A list of array libraries.", rich_help_panel=INTERFACES)] = "",
    call: Annotated[str, Option(help=CALLS, rich_help_panel=INTERFACES)] = "",
    library: Annotated[bool, Option("--library", help="Allow the library kernel, as by default.")] = False,
    kernel: products.KernelName = None,
    precision: products.Precision = "full",
    order: Annotated[str, Option(help="A contraction's result: K for any layout, or C.")] = "K",
    peers: Annotated[str, Option(help="A list of peers, or all.")] = "",
    control: Annotated[bool, Option("--control", help="Also race a peer against itself.")] = False,
    budget: Annotated[float | None, Option(min=0, help="Seconds of timing for each case.")] = None,
    limit: Annotated[float | None, Option(min=0, help="Start no case after this many seconds.")] = None,
    style: Annotated[
        Format | None,
        Option("--format", help="By default a table, if it fits.", rich_help_panel=OUTPUT),
    ] = None,
    json_path: Annotated[
        Path | None, Option("--json", help="Also write here.", rich_help_panel=OUTPUT)
    ] = None,
    page_path: Annotated[
        Path | None, Option("--report", help="Also write an HTML page with plots.", rich_help_panel=OUTPUT)
    ] = None,
    steps: Annotated[int | None, Option(min=1, help=STEP_COUNT, rich_help_panel=FRESH)] = None,
    cache: Annotated[str, Option(help="The cache's states.", rich_help_panel=FRESH)] = "empty,full",
    jobs: Annotated[int, Option(min=1, help=JOBS, rich_help_panel=FRESH)] = 1,
    timeout: Annotated[float, Option(min=1, help="Seconds for a pass.", rich_help_panel=FRESH)] = 300,
    small: Annotated[bool, Option("--small", help="Tiny models, as a trial.", rich_help_panel=FRESH)] = False,
) -> None:
    """Check and time products, or whole programs, beside other libraries."""
    from rich.console import Console
    from rich.progress import track

    from anymul.bench import cases, page, report, runner, suites

    start = time.perf_counter()
    alone = _check_options(context, targets or [])
    try:
        pattern = re.compile(only)
    except re.error as error:
        raise ValueError(f"--only needs a regular expression: {error}") from None
    hardware = products.find_device(device)
    if json_path and targets:
        json_path.open("a").close()  # so that a bad path costs no run
    if alone in (ACCELERATE, JIT, REWRITTEN, GROUPED, INVARIANT):
        raise typer.Exit(int(not programs.statements(alone, hardware, only, budget, small, json_path)))
    if alone == QUANTIZED:
        others = [target for target in targets or [] if target != QUANTIZED]
        layers = products.select(others, hardware, "bfloat16", "nt", None, None, rows, precision)
        raise typer.Exit(int(not quantized.bench(hardware, layers, only, kernel, budget, small, json_path)))
    if alone == FUNCTIONS:
        raise typer.Exit(int(not functions.bench(hardware, only, budget, json_path)))
    if alone == DISTANCES:
        passed = distances.bench(hardware, data, only, budget, peers, small, seed, json_path)
        raise typer.Exit(int(not passed))
    if alone == CONTRACTIONS:
        named = context.get_parameter_source("dtype")
        passed = contractions.bench(
            contractions.select(targets or [], "small" if small else hardware.kind, only),
            hardware,
            dtype if named and named.name == "COMMANDLINE" else None,
            order=order,
            sample=sample,
            seed=seed,
            budget=budget,
            limit=limit,
            json_path=json_path,
        )
        raise typer.Exit(int(not passed))
    if alone:
        request = programs.ProgramOptions(hardware, steps or STEPS[alone], cache, seed, timeout, json_path)
        if alone == PROGRAMS:
            raise typer.Exit(int(not programs.programs(request, only, jobs, small)))
        programs.new_shapes(request)
        return
    os.environ["ANYMUL_LIBRARY"] = str(int(library))
    if not targets:
        for name, members in suites.suites(hardware.kind, seed).items():
            typer.echo(f"{name:<10} {len(members):>3} cases, from {members[0]} to {members[-1]}")
        typer.echo(f"{PROGRAMS:<10} whole PyTorch programs, plain and under accelerate()")
        typer.echo(f"{NEW_SHAPES:<10} the host's time for a shape's first call")
        typer.echo(f"{ACCELERATE:<10} NumPy or CuPy statements, plain and under accelerate()")
        typer.echo(f"{JIT:<10} jitted JAX functions, with jnp.matmul and with anymul.matmul")
        typer.echo(f"{REWRITTEN:<10} NumPy and PyTorch expressions, beside one call of anymul's")
        typer.echo(f"{DISTANCES:<10} nearest, cdist and semirings, beside FAISS, scikit-learn or PyTorch")
        typer.echo(f"{GROUPED:<10} grouped products of experts and graphs, beside PyTorch's")
        typer.echo(f"{INVARIANT:<10} batch-invariant layers, beside ordinary ones")
        typer.echo(f"{CONTRACTIONS:<10} 24 tensor contractions, beside each library's einsum")
        typer.echo(f"{GATES:<10} a gate on each pair of a state vector's qubits, beside a copy")
        typer.echo(f"{QUANTIZED:<10} layers with quantised weights, beside PyTorch's bfloat16 and int4")
        typer.echo(f"{FUNCTIONS:<10} each function through each array library, beside the user's own way")
        return

    chosen = products.select(targets, hardware, dtype, layout, into, modulus, rows, precision, data, seed)
    chosen = [replace(case, kernel=kernel) for case in chosen]
    if arrays or call:
        chosen = cases.through(chosen, arrays.split(","), (call or "matmul").split(","))
    chosen = [case for case in chosen if pattern.search(f"{case.group} {case}")]
    chosen = cases.sample(chosen, sample, seed) if sample else chosen
    chosen = [cases.nearby(case, near, seed) for case in chosen] if near else chosen
    if not chosen:
        raise ValueError("no case is left to run")
    if page_path:
        page.prepare(page_path)

    settings = runner.Settings(budget, tuple(filter(None, peers.split(","))), control, seed)
    rig = runner.prepare(hardware, chosen)
    if unknown := set(settings.peers) - {"all", *rig.peers}:
        raise ValueError(f"{hardware} has no peer {unknown.pop()!r}; it has {', '.join(rig.peers)}")
    if unknown := {case.arrays for case in chosen if case.arrays} - set(rig.libraries):
        raise ValueError(f"{unknown.pop()!r} is not among the arrays for {hardware}: {list(rig.libraries)}")
    facts: dict[str, Any] = {
        "device": f"{hardware} {hardware.name}",
        "copy GB/s": round(rig.copy_bandwidth / 1e9),
    }
    facts["seconds to start"] = round(time.perf_counter() - start, 1)

    console, results = Console(markup=False, highlight=False), []
    style = style or (Format.table if console.width >= TABLE_WIDTH else Format.plain)
    if style is Format.plain:
        typer.echo(report.line(report.HEADINGS))
    waiting = timing.contention()
    try:
        # A bar that redrew itself from a thread would disturb the timings.
        bar: dict[str, Any] = {"auto_refresh": False, "transient": True, "console": console}
        quiet = style is Format.plain or not console.is_terminal
        for result in track(runner.run(rig, chosen, settings), "timing", len(chosen), disable=quiet, **bar):
            results.append(result)
            if style is Format.plain:
                typer.echo(report.line(report.row(result)))
            if limit is not None and time.perf_counter() - start > limit:
                break
    finally:
        failures = sum(result.error is not None for result in results)
        facts |= {"seconds in all": round(time.perf_counter() - start, 1), **rig.notes()}
        facts |= {"cases": len(chosen), "run": len(results), "failed": failures}
        if warning := report.too_busy(waiting()):
            facts["warning"] = warning
        if json_path:
            json_path.write_text(json.dumps(report.as_json(facts, results), indent=1), encoding="utf-8")
        if page_path:
            report.write_html(page_path, hardware, facts, results)
        _conclude(console, style, results)
        typer.echo(", ".join(f"{name}: {fact}" for name, fact in facts.items()))
    raise typer.Exit(int(failures > 0))


def _check_options(context: typer.Context, targets: list[str]) -> str | None:
    """Refuse options that the targets would ignore, and return the target that stands alone, if one does."""
    kinds = [CONTRACTIONS if contractions.is_contraction(target) else target for target in targets]
    alone = next((kind for kind in kinds if kind in OWN_OPTIONS), None)
    if alone not in (None, QUANTIZED) and len(kinds) > 1 and set(kinds) != {CONTRACTIONS}:
        raise ValueError(f"{alone} takes no other target beside it")
    for_products = set(context.params) - (OWN_OPTIONS[PROGRAMS] - {"only"}) - {"order"}
    allowed = SHARED_OPTIONS | OWN_OPTIONS[alone] if alone else for_products
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in allowed and source and source.name == "COMMANDLINE":
            raise ValueError(f"{option.opts[0]} does not apply to {alone or 'suites, shapes and files'}")
    return alone


def _conclude(console: Any, style: Format, results: list["Result"]) -> None:
    from anymul.bench import report

    summaries = [summary.row() for summary in report.summarise(results)]
    if style is Format.table:
        console.print(report.table(report.HEADINGS, list(map(report.row, results))))
        console.print(report.table(report.SUMMARY_HEADINGS, summaries))
        return
    shown = list(report.most_telling(results)) if style is Format.summary else []
    shown += sorted(results, key=lambda result: result.worst) if style is Format.worst else []
    headings = [report.HEADINGS] if shown else []
    for entries in (*headings, *map(report.row, shown), report.SUMMARY_HEADINGS, *summaries):
        typer.echo(report.line(entries))
