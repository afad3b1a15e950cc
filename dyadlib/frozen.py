"""`freeze`: pack a model's DYAD layers once, for inference on the CPU."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from dyadlib.kernels import extension, native, packed_product
from dyadlib.kernels.packing import MOST_INT8_BLOCK, Packed, TileShape, pack
from dyadlib.layer import DyadLinear
from dyadlib.plain_weights import why_not_plain

Model = TypeVar("Model", bound=nn.Module)
_GONE = (
    "a frozen DYAD layer holds its weights only in packed form: read them with state_dict(), "
    "and change them with load_state_dict()"
)


def freeze(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Pack the weights of every DYAD layer, in place, and put the model in eval mode.

    The packed weights are the only copy, so they cannot go stale. `state_dict()` gives ordinary
    ones, loading or casting packs anew, and training or a move off the CPU is refused.
    After an error the model is as it was. Returns the model.

    Args:
        dtype: `torch.int8` rounds the weights, with a scale for each output, and each token's
            inputs as they arrive. None keeps the layers' own precision.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if dtype not in (None, torch.int8):
        raise ValueError(f"dtype must be None or torch.int8, not {dtype!r}: cast with model.to()")
    layers = {name: x for name, x in model.named_modules() if isinstance(x, DyadLinear)}
    if not layers:
        raise ValueError("nothing to freeze: the model has no DYAD layer, so convert it first")
    from dyadlib.kernels import flop_formulas  # noqa: F401 (or a FLOP counter would count 0)

    states, holders = [], Counter(x for part in model.modules() for x in part.parameters(False))
    for name, layer in layers.items():
        if any(holders[x] > 1 for x in layer.parameters()):
            raise ValueError(f"cannot freeze {name}: another module holds its weight or bias too")
        plain, is_int8, own = layer, dtype is torch.int8, None
        if isinstance(layer, FrozenDyadLinear):  # a trip through half precision would round
            plain, is_int8, own = layer.thawed(torch.float32), is_int8 or layer.is_int8, layer.dtype
        states.append(_packed_state(plain, is_int8, name or "the layer", own))
    for layer, state in zip(layers.values(), states, strict=True):
        layer._parameters.clear()
        layer._buffers.clear()
        layer.__class__ = FrozenDyadLinear
        vars(layer).update(state)
    return model.eval()


def _packed_state(
    layer: DyadLinear, is_int8: bool, name: str, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    if reason := _obstacle(layer, is_int8):
        raise ValueError(f"cannot freeze {name}: {reason}")
    dtype, chosen = dtype or layer.weight.dtype, extension.chosen
    stored = torch.int8 if is_int8 else torch.float32 if dtype is torch.float16 else dtype
    tile = TileShape(*extension.TILE_SHAPES[extension.INSTRUCTION_SETS[chosen]])
    with torch.inference_mode(False):  # so that the layer also runs outside that mode
        packed = pack(layer.weight, layer.bias, layer.pattern, stored, tile)
    return {"packed": packed, "dtype": dtype, "is_int8": is_int8, "instruction_set": chosen}


def _obstacle(layer: DyadLinear, is_int8: bool) -> str | None:
    if reason := why_not_plain(layer, DyadLinear, layer.pattern.weight_shape):
        return reason
    if type(layer) is not DyadLinear:
        return f"it is a {type(layer).__name__}, whose own methods would be lost"
    if not layer.weight.is_cpu:
        return f"frozen layers run on the CPU alone, and not on {layer.weight.device}"
    if layer.weight.dtype not in native.DTYPES:
        return f"frozen layers have no kernel for {layer.weight.dtype}"
    if not layer.weight.numel():
        return "it has no weights"
    if is_int8 and layer.pattern.block_in > MOST_INT8_BLOCK:
        return f"int8 sums could overflow with over {MOST_INT8_BLOCK:,} inputs a block"
    if is_int8 and not layer.weight.detach().isfinite().all():
        return "its weight holds NaN or inf"
    return extension.missing or None


class FrozenDyadLinear(DyadLinear):
    """What `freeze` makes of a layer. It has no parameters."""

    packed: Packed
    dtype: torch.dtype  # of its inputs and outputs
    is_int8: bool
    instruction_set: int

    def forward(self, input: Tensor) -> Tensor:
        return packed_product.run(input, (self,))

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.dtype, self.is_int8, self.instruction_set, self.training

    @property
    def packed_bytes(self) -> int:
        return self.packed.memory.nbytes

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _Unreadable(self.pattern.weight_shape, self.dtype)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return None if self.packed.bias is None else _Unreadable((self.out_features,), self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise RuntimeError(_GONE)
        super().__setattr__(name, value)

    def thawed(self, dtype: torch.dtype | None = None) -> DyadLinear:
        """A new, ordinary layer with the weights that this one multiplies by."""
        pattern, bias, dtype = self.pattern, self.packed.bias, dtype or self.dtype
        options: Any = {"n_dyad": pattern.n_dyad, "variant": pattern.variant}
        layer = DyadLinear(*pattern.sizes[:2], bias is not None, "meta", **options)
        layer.weight = nn.Parameter(self.packed.unpacked().to(dtype))
        if bias is not None:
            layer.bias = nn.Parameter(bias.to(dtype, copy=True))
        layer._mark_variant()
        return layer

    def _repack(self, layer: DyadLinear, dtype: torch.dtype | None = None) -> None:
        vars(self).update(_packed_state(layer, self.is_int8, "the layer again", dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenDyadLinear":
        probe = fn(self.packed.scales.new_empty(0, dtype=self.dtype))
        if probe.dtype is not self.dtype or not probe.is_cpu:
            self._repack(self.thawed()._apply(fn))
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        self.thawed().requires_grad_(False)._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        layer, is_named = self.thawed(), any(key.startswith(prefix) for key in state_dict)
        layer._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks
        layer._load_from_state_dict(state_dict, prefix, *rest)
        if is_named:  # a trip through half precision rounds
            self._repack(layer)

    def __getstate__(self) -> dict[str, Any]:
        # Unpacked, since another CPU packs otherwise.
        return super().__getstate__() | {"packed": self.thawed(torch.float32)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._repack(state["packed"], self.dtype)

    def extra_repr(self) -> str:
        stored = "int8" if self.is_int8 else str(self.dtype).removeprefix("torch.")
        return f"{super().extra_repr().rpartition(', backend')[0]}, weights={stored}"


class _Unreadable(Tensor):
    """Has a shape and a dtype, which models such as T5 look at, and refuses all else."""

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "_Unreadable":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in ("__set__", "requires_grad_"):  # as in `weight.data = ...`
            raise RuntimeError(_GONE)
        return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(_GONE)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed, {tuple(self.shape)}>"
