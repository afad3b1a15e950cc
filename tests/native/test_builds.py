"""The C++ alone: under sanitizers, with AVX-512's shapes on any CPU, and for NEON under qemu."""

import copy
import random
import shutil
import subprocess
from pathlib import Path

import block_oracle
import oracle
import pytest
import torch

from dyadlib import DyadMLP
from dyadlib.kernels import extension, native
from dyadlib.kernels.activations import ACTIVATIONS
from dyadlib.kernels.packing import TileShape, pack

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "dyadlib" / "kernels" / "csrc"
SANITIZED = "g++ -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
EMULATED = f"{SANITIZED} -DDYAD_EMULATE_AVX512 -Wno-psabi"
AVX512 = "-mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"

# The instruction set that a build needs, how it is compiled, and what runs it.
BUILDS = {
    "portable": (None, SANITIZED, None),
    "avx2": ("avx2", f"{SANITIZED} -mavx2 -mfma", None),
    "avx2_vnni": ("avx2_vnni", f"{SANITIZED} -mavx2 -mfma -mavxvnni", None),
    "avx512_bf16": ("avx512_bf16", f"{SANITIZED} {AVX512} -mavx512vnni -mavx512bf16", None),
    "emulated_avx512": (None, EMULATED, None),
    "emulated_avx512_bf16": (None, f"{EMULATED} -DDYAD_EMULATE_BF16 -DDYAD_EMULATE_VNNI", None),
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
    command = [*filter(None, [emulator]), program]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0 and "checks passed" in ran.stdout, ran.stdout + ran.stderr

    tile = TileShape(*map(int, ran.stdout.split()[-4:]))
    cases = [frozen_case(tmp_path, seed, tile) for seed in range(80)]
    subprocess.run([*command, tmp_path], check=True)
    for seed, (expected, dtype, is_int8) in enumerate(cases):
        content = bytearray((tmp_path / f"{seed}.y").read_bytes())
        y = torch.frombuffer(content, dtype=dtype).view(expected.shape)
        if is_int8:
            assert (y - expected).norm() <= 0.03 * max(expected.norm(), 1), seed
        else:
            oracle.assert_near(y, expected, dtype, seed)


@torch.no_grad()
def frozen_case(folder, seed, tile):
    """Write a layer or a block for check.cpp's `run_frozen`, and return the oracle's output."""
    draw = random.Random(seed)
    dtype, is_int8 = draw.choice(list(native.DTYPE_CODES)), draw.random() < 0.5
    block = DyadMLP(
        draw.randint(1, 200),
        draw.choice([draw.randint(1, 500), 256]),
        dtype=dtype,
        activation=draw.choice(list(ACTIVATIONS)),
        gated=seed % 3 == 2,
        n_dyad=draw.randint(1, 6),
        variant=draw.choice(["it", "ot", "dt"]),
    )
    x = torch.randn(draw.choice([1, 3, 13, 100, 310]), block.up.in_features, dtype=dtype)
    twin, layers = copy.deepcopy(block).double(), dict(block.named_children())
    expected = block_oracle.reference(twin, x.double())
    if seed % 3 == 0:
        del layers["down"]
        expected = oracle.linear(x.double(), twin.up.weight, twin.up.bias, twin.up)
    x.view(torch.uint8).numpy().tofile(folder / f"{seed}.x")
    for name, layer in layers.items():
        stored = torch.int8 if is_int8 else dtype
        packed = pack(layer.weight, layer.bias, layer.pattern, stored, tile)
        packed.memory.numpy().tofile(folder / f"{seed}.{name}")
    call = native.DTYPE_CODES[dtype], draw.randint(1, 3), len(x), ACTIVATIONS[block.activation].code
    with (folder / "cases").open("a") as cases:
        print(seed, *call, expected.numel() * dtype.itemsize, file=cases)
    return expected, dtype, is_int8
