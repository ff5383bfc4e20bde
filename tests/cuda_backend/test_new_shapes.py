"""New shapes on CUDA, against a stand-in for the driver that records what each launch would read."""

import contextlib
import ctypes
import gc
import hashlib
import random
import struct
import weakref
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

import anymul
from anymul import backends
from anymul.backends import probes
from anymul.backends.cuda.runtime import driver
from anymul.backends.cuda.steps import Arena, Number, Pointer, TensorMap
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.compile import workers
from anymul.core import dtypes, shapes, symbolic
from anymul.core.problem import Problem, View
from anymul.dispatch import panels, selection

H100 = backends.target("sm_90")
ADDRESSES = [(slot + 1) << 40 for slot in range(5)]


def words(address, count):
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count))


def stand_in(step):
    """A binary whose name is a digest of all that the compiler would be told."""
    constants = [leaf for _, leaf in step.leaves() if not isinstance(leaf, Number | Pointer | TensorMap)]
    assert type(symbolic._gathered(constants, lambda symbol: symbol)) is list, (
        "the compiler would get a symbol"
    )
    maps = [
        {"block_size": (1, *x.block), "swizzle": 3} for x in step.parameters() if isinstance(x, TensorMap)
    ]
    return Binary(
        hashlib.sha256(repr(step.specialisation()).encode()).hexdigest()[:12], 128, 0, maps, "", b""
    )


@pytest.fixture
def launches(monkeypatch):
    """Gives the list to which each launch adds its kernel, grid, stream and parameters' addresses."""
    seen = []

    def encode(target, kind, rank, source, sizes, *rest):
        ctypes.memmove(target, struct.pack("6q", source.value, *words(sizes.value, 5)), 48)

    def launch(config, kernel, parameters, extra):
        grid, stream = struct.unpack("I28xq", ctypes.string_at(config, 40))
        seen.append((f"{kernel.value:012x}", grid, stream, list(parameters)))

    library = SimpleNamespace(
        cuLaunchKernelEx=launch,
        cuTensorMapEncodeTiled=encode,
        cuTensorMapReplaceAddress=lambda target, source: ctypes.memmove(target, bytes(source), 8) and 0,
    )
    context = SimpleNamespace(
        kernel=lambda binary: int(binary.name, 16), current_test=lambda: lambda: True, is_only_device=True
    )
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(cubins, "binaries", lambda steps, capability: list(map(stand_in, steps)))
    monkeypatch.setitem(vars(H100), "context", context)
    return seen


def check(launches, steps, stream, addresses):
    """Each launch must read what its step says, parameter by parameter."""
    assert [x[:3] for x in launches] == [(stand_in(step).name, step.blocks, stream) for step in steps]
    for (*_, places), step in zip(launches, steps, strict=True):
        expected = []
        for x in step.parameters():
            if isinstance(x, TensorMap):
                strides = [stride * x.pointer.dtype.itemsize for stride in x.strides[::-1]]
                expected.append((addresses[x.pointer.slot] + x.pointer.offset, *x.shape[::-1], *strides))
                expected += [(n,) for n in (*x.shape, *x.strides, 1)]
            else:
                expected.append((x.value if isinstance(x, Number) else addresses[x.slot] + x.offset,))
        assert [words(at, len(x)) for at, x in zip(places, [*expected, (0,), (0,)], strict=True)][
            :-2
        ] == expected


def test_a_launch_keeps_the_attributes_that_its_config_points_at(launches, monkeypatch):
    alive = weakref.WeakSet()

    class Config(cu.CUlaunchConfig):
        def __init__(self):
            super().__init__()
            alive.add(self)

    monkeypatch.setattr(cu, "CUlaunchConfig", Config)
    problem = probes.probe(dtypes.float16, 64, 64, 64, "nt", False)
    launch = H100.kernel("portable").build(problem, selection.choose(problem, H100, "portable").config)
    gc.collect()
    assert launch and len(alive) == 1


def problem_from(dtype, numbers):
    count, m, n, k, *strides = numbers
    parts = (((count, m, k), strides[:3]), ((count, k, n), strides[3:]), ((count, m, n), (m * n, n, 1)))
    views = [View(dtype, shape, tuple(steps), aligned=True) for shape, steps in parts]
    return shapes.fold(Problem(*(view.with_axes(view.axes()) for view in views), dtype))[0]


def traced(dtype, whole_program=False):
    def plan(numbers):
        problem = problem_from(dtype, numbers)
        kernel, config, _ = selection.choose(problem, H100, whole_program=whole_program)
        return kernel, config, panels.schedule(problem, kernel, config, 2**40)

    return symbolic.Traced(plan)


def drawn(draw, largest=6000):
    step, count = draw.choice((1, 8, 64)), draw.choice((1, 1, 1, 3, 200))
    m, n, k = (-(-round((largest / count**0.5) ** draw.random()) // step) * step for _ in range(3))
    strides = []
    for rows, columns in ((m, k), (k, n)):
        pad = draw.choice((0, 0, 0, 3, 8))
        own = (columns + pad, 1) if draw.random() < 0.5 else (1, rows + pad)
        strides += (rows * own[0] if own[1] == 1 else columns * own[1], *own)
    return count, m, n, k, *strides


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64", "int16"])
def test_a_replayed_path_launches_what_planning_afresh_would(launches, dtype):
    dtype, draw = dtypes.named(dtype), random.Random(0)
    planner = traced(dtype)
    for _ in range(12):
        count, m, n, k, *strides = first = drawn(draw)
        # Smaller neighbours with the same strides often share the first one's path.
        for numbers in (
            first,
            (count, max(1, m - 8), n, k, *strides),
            (count, m, n, max(1, k - 8), *strides),
        ):
            kernel, config, (launch, scratch) = planner.run(numbers)
            problem = problem_from(dtype, numbers)
            assert (kernel, config) == selection.choose(problem, H100)[:2]
            steps = kernel.steps(problem, config, arena := Arena())
            assert scratch >= arena.nbytes
            for stream, addresses in ((0, ADDRESSES), (7, [at + 256 for at in ADDRESSES])):
                launches.clear()
                launch(stream, *addresses[:4])
                check(launches, steps, stream, addresses)


@pytest.mark.parametrize("whole_program", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_thousands_of_lengths_take_few_paths_and_binaries(launches, monkeypatch, dtype, whole_program):
    paths, trace = [], symbolic._trace
    monkeypatch.setattr(symbolic, "_trace", lambda *given: paths.append(None) or trace(*given))
    planner = traced(dtypes.named(dtype), whole_program)
    for m in range(1, 16385, 3):
        planner.run((1, m, 3072, 768, m * 768, 768, 1, 0, 1, 768))[2].launch(0, *ADDRESSES[:4])
    assert len(paths) <= (12 if whole_program else 24)
    assert len({name for name, *_ in launches}) <= (14 if whole_program else 32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_default_choices_stay_within_the_listed_set(dtype):
    def binaries(kernel, problem, config):
        return {step.specialisation() for step in kernel.steps(problem, config, Arena())}

    dtype, draw = dtypes.named(dtype), random.Random(1)
    jobs = list(workers.default_set(H100, dtype))
    listed = set().union(*(binaries(job.kernel_on(H100), job.problem, job.config) for job in jobs))
    assert len(listed) <= 340
    for _ in range(300):
        problem = probes.probe(dtype, *drawn(draw, 16384)[1:4], *draw.choice(probes.FORMS))
        kernel, config, _ = selection.choose(problem, H100, whole_program=draw.random() < 0.5)
        if kernel.name != "streaming" and min(problem.m, problem.n, problem.k) > 1:
            assert binaries(kernel, problem, config) <= listed, (problem, config)


@pytest.mark.gpu
@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layout", ["nn", "nt", "tn"])
def test_neighbouring_shapes_on_the_gpu(dtype, layout, accelerated):
    """Small whole numbers make every sum exact, so the product is known bit for bit."""
    torch = pytest.importorskip("torch")
    draw, generator = random.Random(layout), torch.Generator("cuda").manual_seed(0)

    def matrix(count, rows, columns, letter):
        shape = (count, rows, columns) if letter == "n" else (count, columns, rows)
        values = torch.randint(-2, 3, shape, device="cuda", generator=generator).to(getattr(torch, dtype))
        return (values if letter == "n" else values.mT).squeeze(0)

    for count, *sizes in ((1, 1100, 1540, 2100), (1, 70, 130, 3000), (1, 20, 3000, 800), (24, 50, 90, 60)):
        for _ in range(12):
            m, n, k = (size - draw.choice((0, 2, 4, draw.randrange(size // 8))) for size in sizes)
            a, b = matrix(count, m, k, layout[0]), matrix(count, k, n, layout[1])
            expected = (a.double() @ b.double()).to(a.dtype)
            with anymul.torch.accelerate() if accelerated else contextlib.nullcontext():
                product = a @ b if accelerated else anymul.matmul(a, b)
            assert torch.equal(product, expected), (count, m, n, k)
