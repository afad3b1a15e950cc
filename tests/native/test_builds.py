"""The C++ alone: under sanitizers, with AVX-512's shapes on any CPU, and for NEON under qemu."""

import shutil
import subprocess
from pathlib import Path

import pytest

from dyadlib.kernels import extension

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "dyadlib" / "kernels" / "csrc"
SANITIZED = "g++ -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
EMULATED = f"{SANITIZED} -DDYAD_EMULATE_AVX512 -Wno-psabi"
AVX512 = "-mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"

# The instruction set that a build needs, how it is compiled, and what runs it.
BUILDS = {
    "portable": (None, SANITIZED, None),
    "avx2": ("avx2", f"{SANITIZED} -mavx2 -mfma", None),
    "avx512_bf16": ("avx512_bf16", f"{SANITIZED} {AVX512} -mavx512bf16", None),
    "emulated_avx512": (None, EMULATED, None),
    "emulated_avx512_bf16": (None, f"{EMULATED} -DDYAD_EMULATE_BF16", None),
    "neon": (None, "aarch64-linux-gnu-g++ -O2 -static", "qemu-aarch64"),
    "clang": (None, "clang++ -O2 -march=native", None),
}


@pytest.mark.parametrize("name", BUILDS)
def test_build(name, tmp_path):
    needed, compile_with, emulator = BUILDS[name]
    if needed and needed not in extension.INSTRUCTION_SETS:
        pytest.skip(f"this CPU has no {needed}")
    for program in filter(None, [compile_with.split()[0], emulator]):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    options = ["-std=c++17", "-pthread", "-Wall", f"-DDYAD_ISA={name}", f"-I{SOURCE}"]
    sources, program = [HERE / "check.cpp", SOURCE / "kernels.cpp"], tmp_path / "check"
    subprocess.run([*compile_with.split(), *options, *sources, "-o", program], check=True)
    ran = subprocess.run([*filter(None, [emulator]), program], capture_output=True, text=True)
    assert ran.returncode == 0 and "checks passed" in ran.stdout, ran.stdout + ran.stderr
