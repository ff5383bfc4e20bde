"""Random weights in every format, and the check of a product with one."""

import numpy as np

import anymul
from anymul import Quantized
from anymul.accuracy import Poisoned, Reference
from anymul.core import dtypes
from anymul.core.problem import dense

BF16, E4M3 = dtypes.bfloat16.numpy, dtypes.float8_e4m3fn.numpy
ROUNDED = ("int8", "int4", "nf4", "mxfp4", "nvfp4", "fp8")
# The weights and bytes in a block, and where its float16 scales lie.
GGUF = {"Q4_0": (32, 18, [0]), "Q8_0": (32, 34, [0]), "Q4_K": (256, 144, [0, 2]), "Q6_K": (256, 210, [208])}
FORMATS = (*ROUNDED, *GGUF, "gptq", "divided")


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def gguf_blocks(kind, n, k):
    weights, size, halves = GGUF[kind]
    blocks = octets(n, k // weights, size)
    for at in halves:
        blocks[..., at : at + 2] = (
            (normal(n, k // weights, 1, seed=at) / 100).astype(np.float16).view(np.uint8)
        )
    return blocks.reshape(n, -1)


def words(codes, bits=4):
    """Packs the last axis into int32, the first code in the lowest bits."""
    shifted = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32) << np.arange(
        0, 32, bits, "u4"
    )
    return shifted.sum(-1, np.uint32).view(np.int32)


def gptq(n, k, group, bits=4, version=1, shuffled=False):
    """Returns GPTQ's tensors, and the weight that they stand for."""
    groups = -(-k // group)
    codes, zeros = octets(n, k) >> 8 - bits, octets(groups, n) >> 8 - bits
    scales, g_idx = normal(groups, n, dtype=np.float16), np.arange(k, dtype=np.int32) // group
    g_idx = np.random.default_rng(k).permutation(g_idx) if shuffled else g_idx
    weight = scales[g_idx].T * (codes.astype(np.float16) - zeros[g_idx].T.astype(np.float16))
    stored = (zeros.astype(int) - (version == 1)) % 2**bits
    return (words(codes, bits).T.copy(), scales, words(stored, bits), g_idx), weight


def weight(format, n, k, dtype=np.float32):
    """Returns a weight whose N and K are the next that the format allows."""
    if format in ROUNDED:
        return anymul.quantize(normal(n, k, dtype=dtype), format)
    if format in GGUF:
        return Quantized.from_gguf(gguf_blocks(format, n, k + -k % GGUF[format][0]), format)
    if format == "gptq":
        return Quantized.from_gptq(*gptq(n + -n % 8, k + -k % 8, 48, shuffled=True)[0])
    scales = normal(n, -(-k // 16), dtype=E4M3)
    return Quantized.from_nvfp4(octets(n, 8 * scales.shape[1]), scales, 3.7, divide=True, dtype=dtype)


def same_bits(x, y):
    return x.dtype == y.dtype and x.shape == y.shape and x.tobytes() == y.tobytes()


def check(target, x, quantized, exactly=False, **options):
    """Holds `x @ quantized.T` on the target to the contract. The result is written between guard bytes."""
    values = quantized.dequantize().mT
    reference = Reference(x, values, options.get("dtype") and dtypes.parse(options["dtype"]), lines=None)
    shape = (*np.broadcast_shapes(x.shape[:-2], values.shape[:-2]), x.shape[-2], values.shape[-1])
    out, (there,) = Poisoned(dense(dtypes.parse(options.get("dtype") or x.dtype), shape)), target.put(x)
    target.into(out, there, quantized.to(there).T, **options)
    wanted = reference.dtype.numpy
    verdict = reference.judge(out.array, target.native(x.astype(wanted), values.astype(wanted)), exactly)
    assert not out.fault() and verdict.passed, f"{quantized}, {x.shape} {x.dtype}: {out.fault() or verdict}"
