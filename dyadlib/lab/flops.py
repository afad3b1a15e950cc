"""The FLOPs of a model's matrix products and convolutions, by torch's counter.

A multiply-add counts 2. Biases, norms, activations and lookups count 0. Attention counts its whole
square, masked or not. What flash attention, `DyadMLP` or transformers' checkpointing computes a
second time to save memory is left out, so the count does not depend on them.

A copy of the model runs in eval mode on fake tensors, which have shapes and no values, so a model
of any size is cheap and may be on the meta device. One that branches on values is run for real.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from dyadlib.frozen import FrozenDyadLinear
from dyadlib.kernels import dispatch, flop_formulas, native_operator, operands, plain_torch
from dyadlib.lab.fastest_dense import FastestLinear
from dyadlib.layer import DyadLinear
from dyadlib.pattern import Pattern

_MANY_TOKENS = 1024


@dataclass(frozen=True)
class Flops:
    """The two counts are equal unless DYAD layers would run on the native kernel.

    So on a GPU `executed` is the torch backend's count. The Triton kernels do less, since they
    merge the overlap too, but only a trial on the device tells whether "auto" takes them.
    """

    nominal: int  # with 2/n of dense for a DYAD layer, as the paper counts
    executed: int  # by the native kernel where it would run, else nominal; meta stands for the CPU


def count_flops(model: Any, tokens: int, *, batch: int = 1, backward: bool = False) -> Flops:
    """Count a Hugging Face text model, with its head, on `batch` sequences of `tokens`.

    An encoder-decoder gets that many on each side. `backward` adds the gradients of the parameters
    that require one, which makes the count that of a training step.
    """
    for name, count in {"tokens": tokens, "batch": batch}.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face text model: "
            "give count_call_flops the model and example inputs"
        )
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    if 0 < positions < tokens:
        raise ValueError(f"the model takes at most {positions:,} tokens, not {tokens:,}")

    padding, end = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos"))
    word = next(token for token in range(3) if token not in (padding, end))
    inputs = {"input_ids": torch.full((batch, tokens), word, device=model.device)}
    if model.config.is_encoder_decoder:
        if isinstance(end, int):  # their classifiers read the last such token
            inputs["input_ids"][:, -1] = end
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return count_call_flops(model, backward=backward, **inputs)


def count_call_flops(
    model: nn.Module, /, *args: Any, backward: bool = False, **kwargs: Any
) -> Flops:
    """Count `model(*args, **kwargs)`, for any torch model."""
    with torch.inference_mode(False), torch.set_grad_enabled(backward), _products_in_sight():
        try:
            return _count(model, (args, kwargs), FakeTensorMode(allow_non_fake_inputs=True))
        except Exception:  # models fail on fake tensors in many ways; a true error comes again
            if any(parameter.is_meta for parameter in model.parameters()):
                raise
        with torch.random.fork_rng(devices=[]):
            return _count(model, (args, kwargs), None)


def _count(model: nn.Module, inputs: Any, fake: FakeTensorMode | None) -> Flops:
    stand_in = partial(_stand_in, fake=fake)
    twin = _twin(model, stand_in, is_fake=fake is not None)
    args, kwargs = tree_map_only(Tensor, stand_in, inputs)
    native_calls: list[tuple[Any, int, torch.dtype, Pattern]] = []
    ours = {operator: _noting(operator, native_calls) for operator in flop_formulas.OPERATORS}
    counter = FlopCounterMode(display=False, custom_mapping=_MISSED_BY_TORCH | ours)
    with fake or nullcontext(), counter:
        outputs = tree_leaves(twin(*args, **kwargs))
        if torch.is_grad_enabled():
            ends = [end for end in outputs if isinstance(end, Tensor) and end.requires_grad]
            if not ends:
                raise ValueError("backward=True, but no output of the model has a gradient")
            torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])

    by_operator = counter.get_flop_counts().get("Global", {})
    others = sum(flops for operator, flops in by_operator.items() if operator not in ours)
    native = sum(flop_formulas.executed_flops(*call) for call in native_calls)
    return Flops(nominal=sum(by_operator.values()), executed=others + native)


def _stand_in(tensor: Tensor, fake: FakeTensorMode | None) -> Tensor:
    if fake is None:
        new = tensor.detach().clone()
    else:
        with fake:
            new = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    learns = tensor.requires_grad and torch.is_grad_enabled()
    return (
        nn.Parameter(new, learns)
        if isinstance(tensor, nn.Parameter)
        else new.requires_grad_(learns)
    )


def _twin(model: nn.Module, stand_in: Callable[[Tensor], Tensor], is_fake: bool) -> nn.Module:
    """A copy that holds stand-ins for the tensors, and computes in ways that the counter sees."""
    loose = [value for module in model.modules() for value in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, loose)]
    twin: Any = copy.deepcopy(model, {id(tensor): stand_in(tensor) for tensor in tensors})
    for original, module in zip(model.modules(), twin.modules(), strict=True):
        if isinstance(original, FrozenDyadLinear):
            module.forward = _twin(
                original.thawed().requires_grad_(False), stand_in, is_fake
            ).forward
        elif isinstance(original, DyadLinear):
            # A fused block sees this `forward`, and then calls its layers one by one.
            product = native_operator.linear if _runs_natively(original) else plain_torch.linear
            module.forward = partial(_dyad_forward, product, module)
        elif type(original) is FastestLinear:  # it would time its ways to multiply
            module.forward = partial(nn.Linear.forward, module)
        elif hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = "eager"
            module.config._experts_implementation = "batched_mm" if is_fake else "eager"
    return twin.eval()


def _runs_natively(layer: DyadLinear) -> bool:
    """Whether it would on many tokens. On few, every backend does the nominal work."""
    if layer.backend == "triton":  # which would refuse the CPU that stands for meta
        return False
    device = "cpu" if layer.weight.is_meta else layer.weight.device
    one = operands.autocast(torch.empty(1, dtype=layer.weight.dtype, device=device))
    return dispatch.choose(layer.backend, one.expand(_MANY_TOKENS, 1)) == "native"


def _dyad_forward(product: Callable[..., Tensor], layer: DyadLinear, input: Tensor) -> Tensor:
    operands.check_input(input, layer.in_features)
    return product(*map(operands.autocast, (input, layer.weight, layer.bias)), layer.pattern)


def _noting(operator: Any, calls: list[Any]) -> Callable[..., int]:
    """The operator's formula, which also lists each call: merged entries take real tensors."""

    def formula(rows: Any, *arguments: Any, **_: Any) -> int:
        calls.append((operator, rows.shape[:-1].numel(), rows.dtype, Pattern(*arguments[-4:])))
        return flop_formulas.nominal_flops(rows, *arguments)

    formula._get_raw = True  # type: ignore[attr-defined]  # tensors, and not just their shapes
    return formula


def _product_flops(left: int) -> Callable[..., int]:
    """For an operator whose outputs each sum over the last axis of its argument number `left`."""

    def formula(*shapes: Size, out_shape: Size, **_: Any) -> int:
        return 2 * out_shape.numel() * shapes[left][-1]

    return formula


_aten = torch.ops.aten
_MISSED_BY_TORCH = {
    **dict.fromkeys((_aten.mv, _aten.dot, _aten._int_mm), _product_flops(0)),
    **dict.fromkeys((_aten.addmv, _aten.addmm_, _aten.baddbmm_), _product_flops(1)),
    torch.ops.quantized.linear_dynamic: _product_flops(0),
}


@contextmanager
def _products_in_sight() -> Iterator[None]:
    """Turn off torch's fused attention, encoder and recurrent layers, which would count 0."""
    backends = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled

    def switch(fast_path: Any, onednn: Any, cudnn: Any) -> None:
        backends.mha.set_fastpath_enabled(fast_path)
        backends.mkldnn.enabled, backends.cudnn.enabled = onednn, cudnn

    switch(False, False, False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switch(*before)
