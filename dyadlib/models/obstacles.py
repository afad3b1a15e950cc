"""Find the dense layers that a swap would break, so that they are named before any change."""

from __future__ import annotations

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

from torch import nn

from dyadlib.models.layers import dense_types

# What a DYAD weight answers as a dense one would.
_SHAPELESS_ATTRIBUTES = {"dtype", "device", "is_cuda", "requires_grad"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_obstacles(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    """For each of the named dense `layers` that cannot be swapped, the reason."""
    tied = find_ties(model)
    read = _read_as_matrices(model)
    reasons = {
        name: _own_obstacle(layer) or tied.get(layer) or read.get(layer)
        for name, layer in layers.items()
    }
    return {name: reason for name, reason in reasons.items() if reason}


def find_ties(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that hold a parameter of another module, each with the other's name."""
    holders = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            holders[id(parameter)].append((name, module))
    return {
        module: f"it is tied to {other_name}"
        for group in holders.values()
        for _, module in group
        for other_name, other in group
        if other is not module
    }


def _own_obstacle(layer: nn.Module) -> str | None:
    parameters = dict(layer.named_parameters())
    weight = parameters.get("weight")
    if "forward" in vars(layer) or all(type(layer).forward is not t.forward for t in dense_types()):
        return f"this {type(layer).__name__} has a forward of its own"
    if weight is None or parameters.keys() - {"weight", "bias"}:
        return "it is pruned or parametrised, or has parameters besides weight and bias"
    if nn.parameter.is_lazy(weight):
        return "it is lazy and has no size yet; run the model once first"
    if not weight.is_floating_point():
        return f"its weight is {weight.dtype}, not floating point"
    return None


def _read_as_matrices(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose `.weight` is used by the forward pass of a module above them."""
    readers: dict[nn.Module, str] = {}
    for owner in model.modules():
        for on_self, path in _weight_reads(type(owner)):  # type: ignore[arg-type]
            for layer in _layers_at(owner, on_self, path):
                readers[layer] = f"{type(owner).__name__} reads its weight as a matrix"
    return readers


def _layers_at(owner: nn.Module, on_self: bool, path: str) -> list[nn.Module]:
    if on_self:
        modules = owner.named_modules(remove_duplicate=False)
        return [module for name, module in modules if path and name == path]
    # `layer.weight` or `self.blocks[0].fc.weight`: it may be any item of the owner's containers.
    return [
        module
        for container in (owner, *owner.children())
        if isinstance(container, _CONTAINERS)
        for item in container.children()
        for name, module in item.named_modules()
        if name == path
    ]


@functools.cache
def _weight_reads(cls: type[nn.Module]) -> frozenset[tuple[bool, str]]:
    """Each `x.a.b.weight` in `forward` or a method that it names, as (x is self, "a.b").

    This reads bytecode because classes defined in a notebook have no source file.
    """
    reads: set[tuple[bool, str]] = set()
    pending, seen = ["forward"], {"forward"}
    while pending:
        for code in _definitions(cls, pending.pop()):
            reads.update(_reads_in(code))
            pending.extend(set(code.co_names) - seen)
            seen.update(code.co_names)
    return frozenset(reads)


def _definitions(cls: type, method: str) -> Iterator[CodeType]:
    for base in cls.__mro__:
        # layers.swap switches off the one path on which these two read weights.
        if base in (nn.Module, nn.TransformerEncoderLayer, nn.TransformerEncoder):
            continue
        function = vars(base).get(method)
        function = function.fget if isinstance(function, property) else function
        if inspect.isfunction(function):
            yield from _with_nested(getattr(inspect.unwrap(function), "__code__", None))


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)


def _reads_in(code: CodeType) -> Iterator[tuple[bool, str]]:
    on_self, chain = False, []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if "weight" in chain:
                at = chain.index("weight")
                if _SHAPELESS_ATTRIBUTES.isdisjoint(chain[at + 1 : at + 2]):
                    yield on_self, ".".join(chain[:at])
            loaded = instruction.argval
            # Since Python 3.13 one instruction may load two variables.
            loaded = loaded[-1] if isinstance(loaded, tuple) and loaded else loaded
            on_self, chain = isinstance(loaded, str) and loaded == "self", []
