"""Runs one config of one kernel on a contraction whose sides span several axes."""

import numpy as np

from anymul.accuracy import Poisoned
from anymul.bench.contractions import cases
from anymul.core import dtypes
from anymul.core.contractions.pairs import Pair
from anymul.core.problem import Feature, Problem, dense

from . import drawn

# Runs of whole vectors, runs of odd lengths, and operands that are contiguous along different axes of K.
FORMS = [
    "aebf,dfce->bdac:4,a=5,b=8,c=12,e=6,f=12",
    "gaebf,gdfce->cgbad:3,g=2,b=13,c=7,f=11",
    "adc,bcd->ab:9,c=64,d=8",
]


class Contraction:
    def __init__(self, case, dtype, stacked=False):
        case = cases.from_text(case) if isinstance(case, str) else case
        rng, dtype = np.random.default_rng(0), dtypes.named(dtype)
        self.operands = [drawn.values(rng, shape, dtype.numpy) for shape in case.shapes]
        self.subscripts, self.result = str(case.equation), dense(dtype, case.result)
        product = Pair(case.equation, *(dense(dtype, shape) for shape in case.shapes), 128).product(
            self.result
        )
        views, self.swapped = (product.stacked(), False) if stacked else product.gathered()
        self.problem = Problem(*views, dtype)

    def check(self, device, kernel, config):
        assert Feature.GATHER in self.problem.features
        out = Poisoned(self.result)
        scratch = np.full(kernel.scratch(self.problem, config) + 1, 255, np.uint8)
        hosts = [*self.operands[:: -1 if self.swapped else 1], out.memory, scratch]
        buffers = [device.allocate(host.nbytes) for host in hosts]
        for buffer, host in zip(buffers, hosts, strict=True):
            device.upload(buffer.address, host)
        a, b, c, scratch = (buffer.address for buffer in buffers)
        kernel.build(self.problem, config)(device.stream, a, b, c + out.offset, scratch)
        device.download(out.memory, c)
        assert out.fault() is None, out.fault()
        wide = [x.astype(np.complex128 if x.dtype.kind == "c" else np.int64) for x in self.operands]
        expected = np.einsum(self.subscripts, *wide, optimize=True).astype(out.array.dtype)
        np.testing.assert_array_equal(out.array, expected, str(config))
