"""The array libraries and devices that the suite runs on. Tests describe their arrays with NumPy."""

import contextlib
import math
from functools import cached_property

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.accuracy import Poisoned, Reference
from anymul.core import dtypes
from anymul.core.problem import dense
from anymul.dispatch import plan_cache


class Target:
    """An array library on a device. Subclasses move bytes, and lay an array over them."""

    kind = "cpu"
    marks = ()
    negative_strides = True
    dtypes = dtypes.ALL

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name

    @property
    def device(self):
        return backends.find(self.kind)

    def active(self):
        return contextlib.nullcontext()

    def native(self, a, b):
        """A function for the product whose score sets the bound, where that is not NumPy's."""
        return None

    def put(self, *hosts):
        """Copies with the hosts' strides and alignment, which share memory wherever the hosts do."""
        memories, arrays = {}, []
        for host in hosts:
            root = host
            while root.base is not None:
                root = root.base
            if id(root) not in memories:
                memories[id(root)] = self.upload(
                    root.ravel("K").view(np.uint8) if root.size else np.zeros(16, "u1")
                )
            arrays.append(self.overlay(memories[id(root)], host.ctypes.data - root.ctypes.data, host))
        return arrays

    def matmul(self, a, b, **options):
        return self.get(anymul.matmul(*self.put(a, b), **options))

    def into(self, poisoned, a, b, **options):
        """Multiplies this target's arrays into a copy of `poisoned`, and always brings that back."""
        memory = self.upload(poisoned.memory)
        out = self.overlay(memory, poisoned.offset, poisoned.array)
        try:
            assert anymul.matmul(a, b, out=out, **options) is out
        finally:
            poisoned.memory[:] = self.get(memory)

    def fault(self, a, b, view=None, exactly=False, **options):
        """How the product of these host arrays breaks the contract, or None. `view` lays the result out."""
        dtype = options.get("dtype") and dtypes.parse(options["dtype"])
        cells = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-1]
        lines = None if cells * a.shape[-1] < 2**20 else 64
        reference = Reference(a, b, dtype, modulus=options.get("modulus"), lines=lines)
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        out = Poisoned(view or dense(reference.dtype, shape))
        self.into(out, *self.put(a, b), **options)
        verdict = reference.judge(out.array, self.native(a, b), exactly)
        return out.fault() or (None if verdict.passed else str(verdict))

    def check(self, a, b, **options):
        fault = self.fault(a, b, **options)
        assert not fault, fault


class NumPy(Target):
    def upload(self, host):
        return host.copy()

    def overlay(self, memory, offset, like):
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)

    def get(self, array):
        return np.asarray(array)


class NumPyOnAVX2(NumPy):
    @contextlib.contextmanager
    def active(self):
        if not self.device.architecture.startswith("avx512"):
            pytest.skip("AVX2 is not a step down on this processor")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ANYMUL_CPU_ISA", "avx2")
            patch.setattr(backends, "_devices", {})
            plan_cache.forget()
            assert self.device.architecture == "avx2"
            yield
        plan_cache.forget()


class PyTorch(Target):
    negative_strides = False

    @cached_property
    def torch(self):
        return pytest.importorskip("torch")

    def upload(self, host):
        return self.torch.tensor(host, device=self.kind)

    def overlay(self, memory, offset, like):
        array = memory.new_empty(0, dtype=getattr(self.torch, like.dtype.name))
        strides = [stride // like.itemsize for stride in like.strides]
        return array.set_(memory.untyped_storage(), offset // like.itemsize, like.shape, strides)

    def get(self, array):
        dtype, host = dtypes.parse(array.dtype), array.resolve_conj().cpu()
        if dtype in dtypes.EXTENDED:
            return host.view(getattr(self.torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype.numpy)
        return host.numpy()


class OnCUDA(Target):
    kind = "cuda"
    marks = (pytest.mark.gpu,)

    def native(self, a, b):
        pytest.importorskip("torch")
        from anymul.accuracy import cublas

        return lambda: cublas.product(a, b, "cuda")


class PyTorchOnCUDA(OnCUDA, PyTorch):
    pass


class CuPy(OnCUDA):
    dtypes = tuple(dtype for dtype in dtypes.ALL if dtype not in dtypes.EXTENDED)

    @cached_property
    def cupy(self):
        return pytest.importorskip("cupy")

    def upload(self, host):
        return self.cupy.asarray(host)

    def overlay(self, memory, offset, like):
        return self.cupy.ndarray(like.shape, like.dtype, memory.data + offset, like.strides)

    def get(self, array):
        return array.get(order="A")


class PyOpenCL(Target):
    kind = "opencl"
    marks = (pytest.mark.opencl,)

    @cached_property
    def arrays(self):
        return pytest.importorskip("pyopencl.array")

    def upload(self, host):
        return self.arrays.to_device(self.device.stream, host)

    def overlay(self, memory, offset, like):
        layout = {"data": memory.base_data, "offset": offset, "strides": like.strides}
        return self.arrays.Array(memory.queue, like.shape, like.dtype, **layout)

    def get(self, array):
        if not array.size:
            return np.empty(array.shape, array.dtype)
        array.finish()
        memory = self.arrays.Array(array.queue, array.base_data.size, np.uint8, data=array.base_data)
        return np.ndarray(array.shape, array.dtype, memory.get(), array.offset, array.strides)


NUMPY, AVX2, TORCH = NumPy("numpy"), NumPyOnAVX2("avx2"), PyTorch("torch")
OPENCL, CUDA, CUPY = PyOpenCL("opencl"), PyTorchOnCUDA("cuda"), CuPy("cupy")

BACK_ENDS = (NUMPY, AVX2, OPENCL, CUDA)  # one target for each set of kernels
LIBRARIES = (NUMPY, TORCH, OPENCL, CUDA, CUPY)  # one for each adapter on each device


def on(*targets):
    """Runs a test's `target` fixture on these targets."""
    params = [pytest.param(target, marks=target.marks, id=target.name) for target in targets]
    return pytest.mark.parametrize("target", params, indirect=True)
