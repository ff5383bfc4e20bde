"""CUDA's decoding without a GPU: its results in Triton's interpreter, and its compiled code."""

from pathlib import Path

import numpy as np
import pytest
from cuda_backend.processes import run_in_the_interpreter
from cuda_backend.test_new_shapes import H100, fake, launches, stand_in  # noqa: F401
from typer.testing import CliRunner

import anymul
from anymul.arrays.numpy import LIBRARY
from anymul.backends.cuda.steps import Arena, Pointer
from anymul.cli import app
from anymul.compile import background, cache
from anymul.core import dtypes
from anymul.core.operands import Slot
from anymul.core.options import Options
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import selection
from anymul.dispatch.quantized import QuantizedCall
from quantized import weights

pytest.importorskip("triton")


def test_results_in_the_interpreter():
    run_in_the_interpreter(Path(__file__).with_name("interpreted.py"))


@pytest.mark.parametrize(
    ("architecture", "format", "m", "name"),
    [
        ("sm_90", "int4", 16, "hopper_decoding"),
        ("sm_80", "Q4_K", 1, "decoding"),
        ("sm_90", "nf4", 2048, "hopper_decoding"),
        ("sm_80", "nf4", 2048, "unpacking"),
    ],
)
def test_the_default_choice_compiles_and_does_not_spill(architecture, format, m, name):
    from cuda_backend.binaries import MOST_SPILLED, spilled_bytes

    from anymul.backends import cuda

    encoding, half = weights.weight(format, 1, 256, weights.BF16).header.encoding, dtypes.bfloat16
    b = View(encoding, (4096, 4096), (1, encoding.row_bytes(4096)), aligned=True)
    problem = Problem(dense(half, (m, 4096)), b, dense(half, (m, 4096)), half)
    kernel, config, _ = selection.choose(problem, cuda.target(architecture))
    assert kernel.name == name
    assert spilled_bytes(kernel.binaries(problem, config)[0]) <= MOST_SPILLED


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float32])
def test_new_shapes_replay_the_launches_of_plain_sizes(dtype, launches):  # noqa: F811
    """Through the whole of `linear`, against the stand-in for the driver."""

    class OnTheH100(type(LIBRARY)):
        def device(self, array):
            return H100

        def stream(self, device):
            return lambda array: 7

    library, quantized = OnTheH100(), weights.weight("int4", 1000, 1160, dtype.numpy).T
    arrays = np.empty((1, 1160), dtype.numpy), quantized.data
    call = QuantizedCall(quantized.header, library, H100, arrays, None, None, Options())
    kernels = set()
    for m in (1, 2, 7, 16, 17, 33, 64, 100, 101, 700, 2048, 2050):
        x = np.empty((m, 1160), dtype.numpy)
        numbers = [number for array in (x, quantized.data) for number in (*array.shape, *array.strides)]
        launches.clear()
        call.run_for(numbers)(x, quantized, None, None)
        plan = call.plan(numbers)
        _, *others = steps = H100.kernel(plan.kernel).steps(plan.problem, plan.config, Arena())
        assert [launch[:3] for launch in launches] == [(stand_in(x).name, x.blocks, 7) for x in steps]
        pointers = [getattr(x, "pointer", x) for step in others for x in step.parameters()]
        assert Slot.B not in [x.slot for x in pointers if isinstance(x, Pointer)], "only decoding reads codes"
        kernels.add(plan.kernel)
    assert kernels == {"decoding", "unpacking"}


def test_the_commands_take_a_format():
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--target", "sm_90", "--dtype", "bf16"]).output

    shown = run("explain", "16x4096x4096", "--weights", "nf4")
    assert "nf4_float32g64_as_bfloat16" in shown and "hopper_decoding" in shown
    assert "fp8 products" in run("explain", "4096", "--weights", "w8a8")
    listed = run("compile", "--weights", "int4", "--list")
    assert "columns=16" in listed and "columns=256" in listed and "-bias" in listed


def test_a_layer_that_compiles_has_its_other_tiles_built_in_the_background(launches, monkeypatch):  # noqa: F811
    def specialisations(kernel, problem, config):
        return {step.specialisation() for step in H100.kernel(kernel).steps(problem, config, Arena())}

    def build(device, steps):
        for listener in cache.miss_listeners:
            listener()

    started = []
    monkeypatch.setattr(LIBRARY, "device", lambda array: H100)
    monkeypatch.setattr(type(H100), "build", build)
    monkeypatch.setattr(background, "start", lambda device, jobs: started.append(jobs))
    weight, x = weights.weight("int4", 1024, 1024).with_dtype("float16"), np.empty((5000, 1024), np.float16)
    plans = [anymul.plan(x[:m], weight.T) for m in (77, 1, 9, 17, 40, 144, 300, 700, 5000)]
    ahead = set().union(*(specialisations(*job) for job in started[0]))
    assert all(specialisations(plan.kernel, plan.problem, plan.config) <= ahead for plan in plans)
