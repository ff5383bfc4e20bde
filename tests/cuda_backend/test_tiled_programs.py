"""The tiled kernels compile with no GPU, fit their cards, and use the instructions that they are meant to."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul import records
from anymul.backends import cuda
from anymul.backends.base import Unsupported
from anymul.backends.cuda.steps import Arena
from anymul.backends.cuda.toolchain import multicast
from anymul.backends.cuda.toolchain.installation import triton_version
from anymul.core import dtypes
from anymul.dispatch.selection import candidates, choose

from .binaries import MOST_SPILLED, spilled_bytes
from .products import config_of, kernel_of, product, shaped

LARGE = (4096, 4096, 4096)


def compiled(architecture, name, problem, recipe=None, most_spilled=MOST_SPILLED, **changes):
    """The PTX of each launch, checked against the card's limits."""
    kernel = kernel_of(cuda.target(architecture), name)
    config = config_of(kernel, problem, recipe, **changes)
    binaries = kernel.binaries(problem, config)
    for step, binary in zip(kernel.steps(problem, config, Arena()), binaries, strict=True):
        assert binary.shared + step.room <= kernel.card.shared, binary.name
        assert spilled_bytes(binary) <= most_spilled, binary.name
    return "\n".join(binary.ptx for binary in binaries)


@pytest.mark.parametrize(
    ("problem", "recipe", "instruction"),
    [
        (shaped("bfloat16", *LARGE, "nt"), None, "m64n256k16.f32.bf16.bf16"),
        (shaped("float16", *LARGE, "tn", "float32"), None, "m64n256k16.f32.f16.f16"),
        (shaped("bfloat16", 4095, 4095, 4095), None, "m64n256k16.f32.bf16.bf16"),
        (shaped("bfloat16", 1500, 3072, 1024), None, "m64n64k16.f32.bf16.bf16"),  # the rim of 192 columns
        (shaped("bfloat16", 1, 1024, 14336, "nt"), None, "k16.f32.bf16.bf16"),
        (shaped("float8_e4m3fn", *LARGE), None, "k32.f32.e4m3.e4m3"),
        (shaped("float32", *LARGE), "pairs", "m64n128k16.f32.f16.f16"),
        (shaped("float32", 32, 4096, 4096), "inline", "k16.f32.bf16.bf16"),
        (shaped("float32", *LARGE, precision="tf32"), "tf32", "k8.f32.tf32.tf32"),
        (shaped("complex64", 512, 512, 512, "nt"), "pairs", "k16.f32.f16.f16"),
        (shaped("float64", *LARGE), None, "m16n8k16.row.col.f64"),
        (shaped("bool", *LARGE), None, "k32.s32.s8.s8"),
        (shaped("int64", *LARGE, "tt"), None, "k32.s32.s8.s8"),
    ],
    ids=str,
)
def test_hopper(problem, recipe, instruction):
    ptx = compiled("sm_90", "hopper", problem, recipe)
    assert instruction in ptx and "cp.async.bulk.tensor" in ptx
    assert "satfinite.s32" not in ptx  # integer sums must wrap


def test_clusters_multicast_both_operands_and_release_stages_in_every_block():
    ptx = compiled("sm_90", "hopper", problem := shaped("bfloat16", 2560, 528, 2064, "nt"))
    assert config_of(kernel_of(cuda.target("sm_90"), "hopper"), problem).cluster == 4
    copies = re.findall(r"cp\.async\.bulk\.tensor\.3d\.shared\S+", ptx)
    assert copies and all(copy.endswith(".multicast::cluster") for copy in copies)
    assert set(re.findall(r"mapa\S+ remote, \S+ (\d);", ptx)) == set("0123")
    assert "mbarrier.arrive.shared::cta" not in ptx


@pytest.mark.parametrize("code", ["ret;", "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];\n$L__BB0_2:"])
def test_code_that_clusters_do_not_know_is_refused(code):
    with pytest.raises(RuntimeError, match="clusters cannot use"):
        multicast.rewrite(f"// cluster arrive 2\n{code}\n// cluster end")


def test_a_long_epilogue_is_hidden_by_turns():
    kernel = kernel_of(cuda.target("sm_90"), "hopper")
    fused = product("bfloat16", 4096, 4096, 512).with_epilogue(anymul.epilogue(anymul.ops.gelu)()).problem
    assert config_of(kernel, fused).turns and "m64n128k16" in compiled("sm_90", "hopper", fused)


@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_a_complex128_b_is_not_packed(layout):
    assert "entry pack" not in compiled("sm_90", "hopper", shaped("complex128", 1024, 1024, 1024, layout))


@pytest.mark.parametrize(
    "problem",
    [
        shaped("bfloat16", 4381, 71, 9451, "tn"),
        shaped("float16", 2823, 4917, 48, "nt", "float32"),
        shaped("float32", 16236, 85, 8789, "nt"),
        shaped("float32", 1742, 1317, 57, "tn"),
    ],
    ids=str,
)
def test_unaligned(problem):
    # Its registers were shared out under Triton 3.6, and later releases want more for the widest tile.
    most_spilled = MOST_SPILLED * (1 if triton_version().startswith("3.6.") else 4)
    ptx = compiled("sm_90", "unaligned", problem, most_spilled=most_spilled)
    assert "wgmma" in ptx and ptx.count(".entry") == 1 + ("entry reduce" in ptx)
    # It finds its four tensor maps by their places among the parameters.
    maps = re.findall(r"\.param \.align \d+ \.b8 (\w+)\[128\]", ptx)
    assert set(maps) == set(re.findall(r"mov\.u64 \S+ (multiply_param_\d+);", ptx)) and len(maps) == 4


@pytest.mark.parametrize(
    ("a", "reason"),
    [
        ({"aligned": False}, "aligned arrays"),
        ({"strides": (-99, 1)}, "evenly spaced"),
        ({"strides": (300, 2)}, "evenly spaced"),
        ({"dtype": dtypes.float16}, "converts no operand"),
    ],
)
def test_unaligned_says_why_it_declines(a, reason):
    problem = shaped("float32", 99, 99, 99)
    with pytest.raises(Unsupported, match=reason):
        list(
            kernel_of(cuda.target("sm_90"), "unaligned").candidates(
                replace(problem, a=replace(problem.a, **a))
            )
        )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("dtype", "recipe", "instruction"), [("bfloat16", None, "bf16.bf16"), ("int16", "digits", "s8.s8")]
)
def test_portable(architecture, dtype, recipe, instruction):
    ptx = compiled(architecture, "portable", shaped(dtype, *LARGE), recipe)
    assert re.search(rf"mma\S*{instruction}", ptx)


def test_portable_planes():
    ptx = compiled("sm_80", "portable", shaped("float32", *LARGE), "pairs")
    assert all(types in ptx for types in ("f32.f16.f16", "f32.bf16.bf16", "f64.f64.f64"))


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_general(dtype):
    assert "tf32" not in compiled("sm_80", "general", shaped(dtype, 35, 33, 37, "tn"))


@pytest.mark.parametrize("into", ["int8", "bfloat16"])
def test_wide_operands_of_a_narrow_product_fit_the_smallest_card(into):
    assert "mma" in compiled("sm_86", "portable", shaped("uint64", 1058, 96, 160, into=into), pack=False)


def test_narrow_operands_widen_to_float64():
    assert "f64.f64.f64" in compiled("sm_80", "portable", shaped("int8", 512, 512, 512, into="float64"))


@anymul.epilogue
def everything(acc, bias, alpha):
    ops = anymul.ops
    return ops.where(acc < 0, ops.gelu(acc * alpha), ops.round(ops.tanh(bias) / ops.sqrt(ops.exp(acc))))


@pytest.mark.parametrize(("name", "dtype"), [("hopper", "bfloat16"), ("portable", "float64")])
def test_epilogues(name, dtype):
    problem = product(dtype, 256, 256, 64).with_epilogue(everything(np.ones(256, "f4"), 2.0)).problem
    assert "sqrt" in compiled("sm_90", name, problem)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_new_m_seldom_compiles(architecture):
    device, programs = cuda.target(architecture), set()
    for m in [*range(1, 130, 7), *range(130, 16384, 401)]:
        kernel, config, _ = choose(problem := shaped("bfloat16", m, 4096, 4096, "nt"), device, None)
        programs |= {repr(step.specialisation()) for step in kernel.steps(problem, config, Arena())}
    assert len(programs) <= 16


@pytest.mark.parametrize(("architecture", "pays"), [("sm_80", True), ("sm_90", True), ("sm_86", False)])
def test_planes_are_chosen_only_where_they_pay(architecture, pays):
    kernel, config, _ = choose(problem := shaped("float32", *LARGE), cuda.target(architecture), None)
    assert ("planes" in kernel.recipe(problem, config)) == pays


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_100"])
def test_the_default_tiles_serve_large_products_of_every_dtype(architecture):
    device = cuda.target(architecture)
    for dtype in ("bfloat16", "float32", "float64", "complex64", "int8", "int32", "int64"):
        kernel, config, _ = choose(problem := shaped(dtype, *LARGE), device, None)
        assert (
            kernel.estimate(problem, config) < 1.25 * candidates(problem, device, device.kernels)[0].estimate
        )


@pytest.mark.parametrize("name", ["hopper", "unaligned", "portable", "streaming", "general"])
def test_a_kernel_that_does_not_declare_a_modulus_is_never_given_one(name):
    with pytest.raises(Unsupported, match="takes no modulus"):
        cuda.target("sm_90").kernel(name).legal_configs(shaped("int8", 8, 8, 8, modulus=7))


def test_a_record_with_hoppers_fields_names_another_kernels_config():
    kernel = cuda.target("sm_90").kernel("residues")
    config = config_of(kernel, shaped("float64", *LARGE))
    released = {"tail": False, "overlap": 0, "cluster_rows": 1, "cluster_columns": 1, "turns": False}
    assert not released.keys() & vars(config).keys()
    assert records.names({"kernel": "residues", "config": vars(config) | released}, "residues", config)


def test_a_cached_kernel_needs_no_triton(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYMUL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = """
import sys
from anymul.core import dtypes
from anymul.backends import cuda
from anymul.core.problem import Problem, dense
view = dense(dtypes.float16, (64, 64))
kernel, problem = cuda.target("sm_80").kernel("general"), Problem(view, view, view, dtypes.float16)
kernel.precompile(problem, kernel.legal_configs(problem)[0])
print("triton" in sys.modules, "torch" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert runs == ["True False", "False False"]
