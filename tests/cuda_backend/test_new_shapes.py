"""New shapes on CUDA, against a stand-in for the driver that records what each launch would read."""

import contextlib
import ctypes
import hashlib
import itertools
import random
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import anymul
from anymul import backends
from anymul.backends import probes
from anymul.backends.base import Scope
from anymul.backends.cuda.runtime import driver
from anymul.backends.cuda.runtime.launcher import launcher
from anymul.backends.cuda.steps import Arena, Number, Pointer, Scalar, Step, TensorMap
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
def fake(monkeypatch):
    """Gives the driver's state. Each launch adds its kernel, grid, stream and parameters to `launches`."""
    state, layouts = SimpleNamespace(launches=[], device=0, status=0), {}

    def binaries(steps, capability):
        made = list(map(stand_in, steps))
        for step, binary in zip(steps, made, strict=True):
            widths = ([6, *[1] * 6] if isinstance(x, TensorMap) else [1] for x in step.parameters())
            layouts[binary.name] = [*itertools.chain(*widths), 1, 1]
        return made

    def encode(target, kind, rank, source, sizes, strides):
        ctypes.memmove(target, struct.pack("6q", source, *words(sizes, rank), *words(strides, 2)), 48)
        return target % 64

    def launch(config, kernel, parameters):
        grid, stream = struct.unpack("I28xq", ctypes.string_at(config, 40))
        widths = layouts[name := f"{kernel:012x}"]
        state.launches.append((name, grid, stream, list(map(words, words(parameters, len(widths)), widths))))
        return state.status

    def get_device(found):
        ctypes.c_int.from_address(found).value = state.device or 0
        return 201 * (state.device is None)

    @contextlib.contextmanager
    def current():
        before, state.device = state.device, 0
        yield
        state.device = before

    functions = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * function.__code__.co_argcount)(function)
        for name, function in (
            ("cuLaunchKernelEx", launch),
            ("cuTensorMapEncodeTiled", encode),
            ("cuCtxGetDevice", get_device),
        )
    }
    context = SimpleNamespace(kernel=lambda binary: int(binary.name, 16), device=0, current=current)
    monkeypatch.setattr(
        driver, "address_of", lambda name: ctypes.cast(functions[name], ctypes.c_void_p).value
    )
    monkeypatch.setattr(cubins, "binaries", binaries)
    monkeypatch.setitem(vars(H100), "context", context)
    return state


@pytest.fixture
def launches(fake):
    return fake.launches


def check(launches, steps, stream, addresses):
    """Each launch must read what its step says, parameter by parameter."""
    assert [x[:3] for x in launches] == [(stand_in(step).name, step.blocks, stream) for step in steps]
    for (*_, read), step in zip(launches, steps, strict=True):
        expected = []
        for x in step.parameters():
            if isinstance(x, TensorMap):
                strides = [stride * x.pointer.dtype.itemsize for stride in x.strides[::-1]]
                expected.append((addresses[x.pointer.slot] + x.pointer.offset, *x.shape[::-1], *strides))
                expected += [(n,) for n in (*x.shape, *x.strides, 1)]
            else:
                expected.append((x.value if isinstance(x, Number) else addresses[x.slot] + x.offset,))
        assert read == [*expected, (0,), (0,)]


def launch_of(*steps):
    return launcher(H100.context, steps, cubins.binaries(steps, 90), pdl=True)


@pytest.mark.parametrize("device", [None, 1], ids=["no context", "another device's"])
def test_a_thread_without_the_devices_context_launches_each_step_once(fake, device):
    steps, fake.device = (
        [Step(name, (Pointer(2, dtypes.int8, offset=8), Number(-5)), 3) for name in "ab"],
        device,
    )
    launch_of(*steps)(7, None, None, ADDRESSES[2], None, 2.5)
    check(fake.launches, steps, 7, ADDRESSES)
    assert fake.device == device


def test_a_refused_launch_raises_and_ends_the_batch(fake):
    fake.status = int(cu.CUresult.CUDA_ERROR_INVALID_VALUE)
    with pytest.raises(driver.CudaError, match="INVALID_VALUE"):
        launch_of(Step("a", (), 1), Step("b", (), 1))(0)
    assert len(fake.launches) == 1


@pytest.mark.parametrize(
    ("dtype", "given", "read"),
    [("float32", 0.1, 0.1), ("float32", 1e300, np.inf), ("float64", -0.1, -0.1), ("int32", -3, -3),
     ("uint64", 2**64 - 1, 2**64 - 1)],
)  # fmt: skip
def test_a_scalar_arrives_in_its_own_type(fake, dtype, given, read):
    launch_of(Step("a", (Scalar(4, dtypes.named(dtype)),), 1))(0, 1, 2, 3, None, given)
    assert np.array(fake.launches[0][3][0], np.int64).view(dtype)[0] == np.dtype(dtype).type(read)


def test_the_words_that_a_launch_changes_are_the_drivers():
    config = cu.CUlaunchConfig()
    config.gridDimX, config.sharedMemBytes, config.hStream, config.numAttrs = 3, 5, 7, 9
    assert words(config.getPtr(), 7) == (3, 0, 0, 5, 7, 0, 9)


def problem_from(dtype, numbers):
    count, m, n, k, *strides = numbers
    parts = (((count, m, k), strides[:3]), ((count, k, n), strides[3:]), ((count, m, n), (m * n, n, 1)))
    views = [View(dtype, shape, tuple(steps), aligned=True) for shape, steps in parts]
    return shapes.fold(Problem(*(view.with_axes(view.axes()) for view in views), dtype))[0]


def traced(dtype, scope=Scope.KERNEL):
    def plan(numbers):
        problem = problem_from(dtype, numbers)
        kernel, config, _ = selection.choose(problem, H100, scope=scope)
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


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [("float64", 4100, 9000, 5000), ("int64", 2100, 1900, 140_000), ("complex128", 2100, 1900, 2000)],
)
def test_the_residue_kernels_launches_are_replayed(launches, monkeypatch, dtype, m, n, k):
    paths, trace = [], symbolic._trace
    monkeypatch.setattr(symbolic, "_trace", lambda *given: paths.append(None) or trace(*given))
    planner = traced(dtype := dtypes.named(dtype))
    for less in range(0, 48, 8):
        numbers = 1, m - less, n - less, k - less, 0, k, 1, 0, n, 1
        kernel, config, (launch, _) = planner.run(numbers)
        launches.clear()
        launch(0, *ADDRESSES[:4])
        check(launches, kernel.steps(problem_from(dtype, numbers), config, Arena()), 0, ADDRESSES)
    assert kernel.name == "residues" and len(paths) <= 3


@pytest.mark.parametrize("scope", Scope)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_thousands_of_lengths_take_few_paths_and_binaries(launches, monkeypatch, dtype, scope):
    paths, trace = [], symbolic._trace
    monkeypatch.setattr(symbolic, "_trace", lambda *given: paths.append(None) or trace(*given))
    planner = traced(dtypes.named(dtype), scope)
    for m in range(1, 16385, 3):
        planner.run((1, m, 3072, 768, m * 768, 768, 1, 0, 1, 768))[2].launch(0, *ADDRESSES[:4])
    assert len(paths) <= (12 if scope is Scope.PROGRAM else 24)
    assert len({name for name, *_ in launches}) <= (14 if scope is Scope.PROGRAM else 32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_default_choices_stay_within_the_listed_set(dtype):
    def binaries(kernel, problem, config):
        return {step.specialisation() for step in kernel.steps(problem, config, Arena())}

    dtype, draw = dtypes.named(dtype), random.Random(1)
    jobs = list(workers.default_set(H100, dtype))
    listed = set().union(*(binaries(job.kernel_on(H100), job.problem, job.config) for job in jobs))
    assert len(listed) <= 420
    for _ in range(300):
        problem = probes.probe(dtype, *drawn(draw, 16384)[1:4], *draw.choice(probes.FORMS))
        kernel, config, _ = selection.choose(problem, H100, scope=draw.choice([*Scope]))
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


def _attention(n, keys_first):
    """Return the numbers of one decoding step's scores, or of its weighted values."""
    return (512, 1, n, 64, 64, 0, 1, 64 * n, 1, 64) if keys_first else (512, 1, 64, n, n, 0, 1, 64 * n, 64, 1)


@pytest.mark.parametrize("keys_first", [False, True])
@pytest.mark.parametrize("scope", Scope)
def test_a_growing_sequence_does_not_compile_for_each_length(scope, keys_first):
    binaries = set()
    for n in range(1, 130):
        problem = problem_from(dtypes.bfloat16, _attention(n, keys_first))
        kernel, config, _ = selection.choose(problem, H100, scope=scope)
        binaries |= {step.specialisation() for step in kernel.steps(problem, config, Arena())}
    assert len(binaries) <= 20


def test_a_brief_call_has_few_classes_and_a_long_one_the_kernels_own():
    def choice(m, n, k, scope):
        return selection.choose(
            problem_from(dtypes.float32, (1, m, n, k, 0, k, 1, 0, n, 1)), H100, scope=scope
        )

    reasons = {scope: {choice(m, 900, 700, scope).reason for m in range(130, 1100, 7)} for scope in Scope}
    assert 2 * len(reasons[Scope.CALL]) < len(reasons[Scope.KERNEL])
    assert choice(3000, 4100, 3500, Scope.CALL) == choice(3000, 4100, 3500, Scope.KERNEL)
