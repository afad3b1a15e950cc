"""Which short floats a device multiplies faster than float32."""

from functools import cache

import torch


@cache
def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def product_type(device: torch.device, mixed: bool) -> torch.dtype:
    """Mixed precision is float16 on a GPU, since a T4 has no bfloat16, and a CPU's best."""
    if mixed and device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if mixed and has_bfloat16(device) else torch.float32
