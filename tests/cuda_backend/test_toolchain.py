"""What anymul assumes of Triton's private API, and what the key of a cached cubin covers."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource

from anymul.backends import cuda
from anymul.backends.base import MissingExtra
from anymul.backends.cuda.steps import Arena, TensorMap
from anymul.backends.cuda.toolchain import builtins, cache, compiler, installation
from anymul.compile import cache as disk

from .products import config_of, shaped

BACK_END = Path(cuda.__file__).parent
PROBLEM = shaped("float16", 16, 16, 16)


@triton.jit
def probe(pointer):
    tl.store(pointer, builtins.scalar(700 + builtins.has_pdl() + 10 * builtins.has_tensor_memory(), tl.int32))


def compiled(capability):
    return compiler.compile_source(ASTSource(probe, {"pointer": "*i32"}), capability, {})


@pytest.mark.parametrize(("capability", "stored"), [(80, 700), (90, 701), (100, 711), (120, 701)])
def test_builtins_see_the_target_whatever_triton_override_arch_says(capability, stored, monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm86")
    binary = compiled(capability)
    assert re.search(rf"\.target sm_{capability}a?\b", binary.ptx) and f", {stored};" in binary.ptx


def test_the_compiler_gives_what_the_launcher_reads():
    binary = compiled(90)
    assert (binary.name, binary.threads, binary.shared, binary.cubin[:4]) == ("probe", 128, 0, b"\x7fELF")
    assert len(set(re.findall(r"probe_param_\d+", binary.ptx))) == 1 + 2  # Triton's two pointers to scratch


def test_a_tensor_map_takes_seven_parameters_and_reports_its_box():
    kernel, problem = cuda.target("sm_90").kernel("hopper"), shaped("float16", 64, 64, 64, "nt")
    config = config_of(kernel, problem, rows=64, columns=64, depth=64, splits=1)
    (step,), (binary,) = kernel.steps(problem, config, Arena()), kernel.binaries(problem, config)
    maps = sum(isinstance(parameter, TensorMap) for parameter in step.parameters())
    assert (
        maps >= 2
        and [(list(x["block_size"]), x["swizzle"]) for x in binary.maps] == [([1, 64, 64], 3)] * maps
    )
    assert len(set(re.findall(r"multiply_param_\d+", binary.ptx))) == len(step.parameters()) + 6 * maps + 2


def test_the_names_that_extend_the_language():
    assert tl.core.is_builtin(builtins.given) and tl.core._unwrap_if_constexpr(tl.constexpr(3)) == 3
    assert "_semantic" in inspect.signature(tl.core.extern_elementwise).parameters
    assert hasattr(knobs.runtime, "add_stages_inspection_hook")


def test_only_the_toolchain_uses_tritons_private_api():
    private = re.compile(
        r"\b(tl|gl)\._?core\b|\b_semantic\b|triton[\w.]*\._\w|triton\.(compiler|backends|runtime)\b"
    )
    users = {path.parent.name for path in BACK_END.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {"toolchain"}


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text("utf-8")) for path in BACK_END.rglob("*.py"))
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert len(names) == len(set(names))


def build():
    kernel = cuda.target("sm_80").kernel("general")
    return kernel.binaries(PROBLEM, config_of(kernel, PROBLEM, splits=1))


@pytest.fixture
def key(monkeypatch):
    """Returns the key under which a cubin would be stored now."""

    def refuse(key, compile_binary):
        raise LookupError(key)

    def current():
        with pytest.raises(LookupError) as caught:
            build()
        return repr(caught.value)

    monkeypatch.setattr(disk, "fetch", refuse)
    monkeypatch.setattr(cache, "_binaries", {})
    return current


@pytest.mark.parametrize(
    "name",
    [
        "TRITON_OVERRIDE_ARCH",
        "DISABLE_PTXAS_OPT",
        "PTXAS_OPTIONS",
        "DISABLE_LLVM_OPT",
        "DISABLE_MMA_V3",
        "TRITON_F32_DEFAULT",
        "LLVM_PASS_PLUGIN_PATH",
        "USE_IR_LOC",
    ],
)
def test_tritons_settings_are_in_the_key(name, key, monkeypatch):
    before = key()
    monkeypatch.setenv("TRITON_CACHE_DIR", "elsewhere")  # which torch.compile sets
    assert key() == before
    monkeypatch.setenv(name, "1")
    assert key() != before


def test_a_knob_set_from_python_is_in_the_key(key):
    before = key()
    with knobs.nvidia.scope():
        knobs.nvidia.disable_ptxas_opt = True
        assert key() != before


def test_another_ptxas_at_the_same_path_is_another_key(key, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas := tmp_path / "ptxas"))
    ptxas.write_bytes(b"release 12.8")
    before = key()
    ptxas.write_bytes(b"release 12.9")
    assert key() != before


def test_pytorchs_own_ptxas_is_part_of_the_build_and_no_setting(key, monkeypatch, tmp_path):
    (ptxas := tmp_path / "ptxas").write_bytes(b"release 13.0")
    without = installation._read_build()
    monkeypatch.setattr(installation, "_pytorchs_ptxas", lambda: [ptxas])
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    before = key()
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    assert key() == before and installation._read_build() != without


def test_every_file_of_tritons_build_is_found_and_counts(monkeypatch, tmp_path):
    folder = installation.find()
    monkeypatch.setattr(installation, "find", lambda: tmp_path)
    builds = {installation._read_build()}
    for pattern in installation._FILES:
        (copy := tmp_path / next(folder.glob(pattern)).relative_to(folder)).parent.mkdir(
            parents=True, exist_ok=True
        )
        copy.write_text("another build")
        builds.add(installation._read_build())
    assert len(builds) == 1 + len(installation._FILES)


def test_nothing_is_stored_once_triton_has_been_upgraded(monkeypatch, set_environment, tmp_path):
    set_environment(ANYMUL_CACHE_DIR=tmp_path)
    monkeypatch.setattr(cache, "_binaries", {})
    monkeypatch.setattr(installation, "_read_build", lambda: "upgraded")
    assert build()[0].cubin and not disk.entries()


def test_without_triton_a_device_has_no_kernels_and_building_names_the_extra(monkeypatch):
    assert cuda.target("sm_80").has_kernels()
    monkeypatch.setattr(installation, "find", lambda: None)
    installation.triton_version.cache_clear()
    assert not cuda.target("sm_80").has_kernels()
    with pytest.raises(MissingExtra, match=r"\.\[cuda\]"):
        build()
