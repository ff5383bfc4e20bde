"""Finds races and out-of-bounds accesses, which a right result can hide, with Oclgrind or compute-sanitizer.

A sanitizer wraps a child process that launches variants on arrays of their exact sizes, and writes a log.
"""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from anymul.compile import workers
from anymul.core.operands import arguments
from anymul.lab.declaration import KernelVariant
from anymul.lab.kernel import MNK, UserKernel

_RACE_ADVICE = {"local": "barrier", "shared": "__syncthreads()"}
_MOST_SIMULATED_PRODUCTS = 2**18  # Oclgrind takes a few microseconds over each
_START_SECONDS = 60  # for a sanitizer, Python and the driver to load


class SanitizerRun(NamedTuple):
    """What one run of a sanitizer showed."""

    fault: str | None  # the first that it found, in any of the variants
    unchecked: dict[KernelVariant, str]  # why a variant did not run to its end


class Sanitizer(ABC):
    """One check by an outside tool."""

    program: ClassVar[str]
    subject: str  # what it looks for, in the plural

    def __str__(self) -> str:
        return self.program

    def executable(self) -> str | None:
        return shutil.which(self.program)

    def refusal(self, kernel: UserKernel) -> str | None:
        """Return why this check cannot run, if it cannot."""
        return None if self.executable() else f"{self.program} is not installed"

    @abstractmethod
    def options(self, kernel: UserKernel, log: Path) -> list[str]:
        """Return the tool's command-line options."""

    @abstractmethod
    def fault(self, log: str) -> str | None:
        """Return the first fault of a kernel that the log reports, in words."""

    @abstractmethod
    def trouble(self, log: str, status: int) -> str | None:
        """Return why a log with no fault does not prove the kernel clean, if it does not."""

    def prepare(self, kernel: UserKernel, shape: MNK) -> None:  # noqa: B027
        """Set the child process up for one launch."""

    def run(
        self, kernel: UserKernel, shapes: Mapping[KernelVariant, Sequence[MNK]], timeout: float
    ) -> SanitizerRun:
        """Launch each variant on its shapes under the tool, for at most `timeout` seconds each."""
        inherited = workers.child_environment({})
        environment = {name: text for name, text in inherited.items() if not name.startswith("OCLGRIND_")}
        with tempfile.TemporaryDirectory(prefix="anymul-") as name:
            folder = Path(name)
            log, progress, output = (folder / x for x in ("log", "progress", "output"))
            (folder / "job").write_bytes(pickle.dumps((self, kernel, dict(shapes), timeout)))
            progress.touch()
            log.touch()
            child = [*workers.python_command(f"from {__name__} import _serve; _serve()"), name]
            try:
                with output.open("wb") as file:
                    status = subprocess.call(
                        [self.executable() or self.program, *self.options(kernel, log), *child],
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        env=environment,
                        timeout=_START_SECONDS + timeout * len(shapes),
                    )
            except (OSError, subprocess.TimeoutExpired) as error:
                reason = f"{self} did not finish" if isinstance(error, subprocess.TimeoutExpired) else error
                return SanitizerRun(None, dict.fromkeys(shapes, str(reason)))
            reported, printed, ended = map(_text, (log, output, progress))

        if fault := self.fault(reported):
            return SanitizerRun(f"{fault} (found by {self})", {})
        errors = list(map(json.loads, ended.splitlines()))
        stop = self.trouble(reported, status)
        if "Timeout (" in printed:  # faulthandler's heading
            stop = f"it took over {timeout:g} s"
        elif status and not reported.strip():
            stop = printed.strip().rpartition("\n")[2] or stop
        errors += [stop or "it stopped early"] * (len(shapes) - len(errors))
        reasons = {variant: error or stop for variant, error in zip(shapes, errors, strict=True)}
        return SanitizerRun(
            None, {variant: f"under {self}, {why}" for variant, why in reasons.items() if why}
        )


class Oclgrind(Sanitizer):
    """A simulated OpenCL device, which checks each access of each work-item."""

    program = "oclgrind"
    subject = "races and out-of-bounds accesses"

    def __str__(self) -> str:
        return "Oclgrind"

    def options(self, kernel: UserKernel, log: Path) -> list[str]:
        real = cast(Any, kernel.device).handle
        return [
            *("--data-races", "--max-errors", "1", "--log", str(log)),
            *("--local-mem-size", str(real.local_mem_size), "--max-wgsize", str(real.max_work_group_size)),
        ]

    def prepare(self, kernel: UserKernel, shape: MNK) -> None:
        kernel.where = kernel.kind
        if "Oclgrind" not in kernel.device.name:
            raise RuntimeError(f"PyOpenCL reached {kernel.device.name}, and not the simulator")
        # Of a large product, only the first work-group and the last are run: a whole tile, and a corner.
        os.environ["OCLGRIND_QUICK"] = str(int(np.prod(shape) > _MOST_SIMULATED_PRODUCTS))

    def fault(self, log: str) -> str | None:
        places = re.findall(r"At line (\d+) \(column \d+\) of (.*):", log)
        at = _at([(path, line) for line, path in places[:2]])
        if match := re.search(r"^(Read-write|Write-write) data race at (\w+) memory", log, re.MULTILINE):
            return _race(match[1].lower(), match[2], at)
        if match := re.search(r"^Invalid (read|write) of size (\d+) at (\w+) memory", log, re.MULTILINE):
            return f"a {match[1]} of {match[2]} bytes outside an array in {match[3]} memory{at}"
        if match := re.search(r"^Index \((-?\d+)\) exceeds static array size \((\d+)\)", log, re.MULTILINE):
            return f"index {match[1]} is outside an array of {match[2]}{at}"
        if match := re.search(r"^Work-group divergence detected \((.*)\)", log, re.MULTILINE):
            return f"not every work-item of a group reaches the {match[1]}{at}"
        if match := re.search(r"^(Invalid|Unaligned|Work-item finished) .*", log, re.MULTILINE):
            return match[0] + at
        return None

    def trouble(self, log: str, status: int) -> str | None:
        return " ".join(log.strip().splitlines()[:2]) or (
            f"it ended with status {status}" if status else None
        )


class ComputeSanitizer(Sanitizer):
    """NVIDIA's checker, which instruments a kernel on the GPU. `tool` is "memcheck" or "racecheck"."""

    program = "compute-sanitizer"

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.subject = "out-of-bounds accesses" if tool == "memcheck" else "races in shared memory"

    def executable(self) -> str | None:
        toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
        return super().executable() or shutil.which(self.program, path=os.path.join(toolkit, "bin"))

    def refusal(self, kernel: UserKernel) -> str | None:
        if self.tool == "racecheck" and _is_triton(kernel) and re.search(r"warp_specialize\s*=", kernel.text):
            return "racecheck reports Triton's own dispatch of specialised warps as a race"
        return super().refusal(kernel)

    def options(self, kernel: UserKernel, log: Path) -> list[str]:
        options = ["--tool", self.tool, "--log-file", str(log), "--error-exitcode", "86"]
        options += ["--print-limit", "4", "--show-backtrace", "no"]
        if self.tool == "memcheck":
            # Padding keeps a stray access out of the next array. The bindings' probes of the driver fail.
            return [*options, "--padding", "4096", "--report-api-errors", "no"]
        # Warnings are about threads of one warp, which only Triton's compiler can order in its kernels.
        return [*options, "--racecheck-detect-level", "error" if _is_triton(kernel) else "warn"]

    def fault(self, log: str) -> str | None:
        for report in re.split(r"\n(?=\S)", re.sub(r"(?m)^=+ ?", "", log)):
            at = _at(re.findall(r" in (\S[^\n:]*):(\d+)", report)[:2])
            if match := re.match(r"Invalid __(\w+)__ (\w+) of size (\d+)", report):
                how = "that is misaligned," if "misaligned" in report else "outside an array"
                return f"a {match[2]} of {match[3]} bytes {how} in {match[1]} memory{at}"
            if re.match(r"(?i)(error|warn\w*): .*(Race reported|hazard detected)", report):
                return _race("read-write" if re.search("Read ", report) else "write-write", "shared", at)
            if re.match("(Invalid|Illegal|Misaligned|Out-of-range|Stack overflow)", report):
                return report.splitlines()[0] + at
        return None

    def trouble(self, log: str, status: int) -> str | None:
        if not status and re.search(r"SUMMARY: 0 (errors|hazards displayed \(0 errors)", log):
            return None
        error = re.search(r"(?im)^=+ (.*error:.*)", log)
        return error[1] if error else f"it ended with status {status}" if status else "it gave no summary"


def sanitizers_for(kernel: UserKernel) -> list[Sanitizer]:
    if kernel.kind == "opencl":
        return [Oclgrind()]
    return [ComputeSanitizer("memcheck"), ComputeSanitizer("racecheck")]


def _is_triton(kernel: UserKernel) -> bool:
    return kernel.path.suffix == ".py"


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace")


def _at(places: Sequence[tuple[str, str]]) -> str:
    """Return files and lines in the form ", at k.cl:18 and k.cl:14"."""
    names = dict.fromkeys(f"{PurePath(path).name}:{line}" for path, line in places)
    return f", at {' and '.join(names)}" if names else ""


def _race(kind: str, space: str, at: str) -> str:
    advice = f": is a {_RACE_ADVICE[space]} missing?" if space in _RACE_ADVICE else ""
    return f"a {kind} race in {space} memory{at}{advice}"


def _launch(kernel: UserKernel, shape: MNK, variant: KernelVariant) -> None:
    """Launch a variant once, and wait. The values differ, since a race that writes equal ones is excused."""
    device, problem, random = kernel.device, kernel.problem(*shape), np.random.default_rng(0)
    buffers = [device.allocate(view.nbytes) for view in problem.views]
    for buffer, view in zip(buffers, problem.views, strict=True):
        values = random.integers(0, 8, view.shape).astype(view.dtype.numpy)
        device.upload(buffer.address, values)
    kernel.build(problem, variant)(device.stream, *arguments([buffer.address for buffer in buffers]))
    device.download(values, buffers[-1].address)


def _serve() -> None:
    """Run the job in the folder that the command line names, and write a line as each variant ends."""
    folder = Path(sys.argv[1])
    sanitizer, kernel, shapes, timeout = pickle.loads((folder / "job").read_bytes())
    with (folder / "progress").open("w", buffering=1) as progress:
        for variant in shapes:
            faulthandler.dump_traceback_later(timeout, exit=True)  # which needs no help from the interpreter
            error = None
            try:
                for shape in shapes[variant]:
                    sanitizer.prepare(kernel, shape)
                    _launch(kernel, shape, variant)
                    if sanitizer.fault(_text(folder / "log")):
                        return
            except Exception as caught:
                error = str(caught).partition("\n")[0] or type(caught).__name__
            print(json.dumps(error), file=progress)
