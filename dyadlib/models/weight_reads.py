"""Find the layers whose `.weight` a forward pass uses as a matrix, without running the model.

This reads bytecode, because classes defined in a notebook have no source file.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

# What a DYAD weight answers as a dense one would.
_SHAPELESS_ATTRIBUTES = {"dtype", "device", "is_cuda", "requires_grad"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# layers.swap switches off the one path on which the two encoders read weights.
_NOT_SEARCHED = (nn.Module, nn.TransformerEncoderLayer, nn.TransformerEncoder)


@dataclass
class _Uses:
    """The attribute paths, such as "a.b", that the code of one class mentions."""

    read_on_self: set[str] = field(default_factory=set)  # self.a.b.weight
    read_on_other: set[str] = field(default_factory=set)  # x.a.b.weight
    passed_on: set[str] = field(default_factory=set)  # self.a.b, not called: it may become that x


def find_weight_readers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each module whose weight may be read directly, with the module that reads it."""
    readers = {}
    for owner in model.modules():
        uses = _uses(type(owner))  # type: ignore[arg-type]
        read = _at(owner, uses.read_on_self - {""})
        if uses.read_on_other:
            unknowns = _at(owner, uses.passed_on - {""})
            for container in (owner, *owner.children()):
                unknowns.extend(container.children() if isinstance(container, _CONTAINERS) else ())
            read += [layer for x in (owner, *unknowns) for layer in _at(x, uses.read_on_other)]
        readers.update({layer: owner for layer in read if layer is not owner})
    return readers


def _at(root: nn.Module, paths: set[str]) -> list[nn.Module]:
    modules = root.named_modules(remove_duplicate=False) if paths else ()
    return [module for name, module in modules if name in paths]


@functools.cache
def _uses(cls: type[nn.Module]) -> _Uses:
    uses = _Uses()
    for code in _reachable_code(cls):
        for variable, path, called in _attribute_chains(code):
            if "weight" in path:
                at = path.index("weight")
                if _SHAPELESS_ATTRIBUTES.isdisjoint(path[at + 1 : at + 2]):
                    reads = uses.read_on_self if variable == "self" else uses.read_on_other
                    reads.add(".".join(path[:at]))
            elif variable == "self" and not called:
                uses.passed_on.add(".".join(path))
    return uses


def _reachable_code(cls: type) -> Iterator[CodeType]:
    """`forward`, and the methods and the functions of the same file that it names, and so on."""
    pending, seen = _methods(cls, "forward"), set()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        for code in _with_nested(function.__code__):
            yield code
            for name in code.co_names:
                pending += _methods(cls, name)
                helpers = _functions([function.__globals__.get(name)])
                pending += [f for f in helpers if f.__globals__ is function.__globals__]


def _methods(cls: type, name: str) -> list[Any]:
    found = [vars(base).get(name) for base in cls.__mro__ if base not in _NOT_SEARCHED]
    return _functions([item.fget if isinstance(item, property) else item for item in found])


def _functions(items: list[Any]) -> list[Any]:
    unwrapped = [
        inspect.unwrap(f) for f in items if inspect.isfunction(f) or type(f) is staticmethod
    ]
    return [function for function in unwrapped if inspect.isfunction(function)]


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)


def _attribute_chains(code: CodeType) -> Iterator[tuple[object, list[str], bool]]:
    """Each `x.a.b` as ("x", ["a", "b"], whether it is called), unless only its type is asked."""
    before, variable, called = None, None, False
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
            called = instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
        elif instruction.opname != "EXTENDED_ARG":
            if path and before != "isinstance":
                yield variable, path, called
            loaded = instruction.argval
            # Since Python 3.13 one instruction may load two variables.
            loaded = loaded[-1] if isinstance(loaded, tuple) and loaded else loaded
            before, variable, path = variable, loaded, []
