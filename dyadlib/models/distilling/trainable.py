"""Which of a student's weights `distill` trains, and the students that it cannot train."""

from typing import Any

from torch import nn

from dyadlib.frozen import FrozenDyadLinear
from dyadlib.models.layers import is_pretrained_model
from dyadlib.models.targets import listing


def trained_parameters(student: Any, teacher: Any) -> dict[str, nn.Parameter]:
    for whose, model in (("student", student), ("teacher", teacher)):
        if not isinstance(model, nn.Module):
            raise TypeError(f"{whose} must be a torch.nn.Module, not {type(model).__name__}")
        if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
            raise ValueError(
                f"the {whose} has weights that are offloaded or on the meta device: "
                f"{listing(absent)}. Load it whole, without a device_map"
            )
    _check_plain(student)
    # A short run sees few of the vocabulary's rows, and these tables are the costliest to train.
    tables = [module for module in student.modules() if isinstance(module, nn.Embedding)]
    tables += [m.get_output_embeddings() for m in student.modules() if is_pretrained_model(m)]
    fixed = {weight for table in tables if table is not None for weight in table.parameters()}
    trained = {n: x for n, x in student.named_parameters() if x.requires_grad and x not in fixed}
    if not trained:
        raise ValueError("the student has nothing to train: its parameters are frozen")
    if not set(teacher.parameters()).isdisjoint(trained.values()):
        raise ValueError(
            "the student and the teacher share parameters. convert works in place, so make the "
            "teacher first: teacher = copy.deepcopy(model)"
        )
    if narrow := [name for name, weight in trained.items() if weight.dtype.itemsize < 4]:
        raise ValueError(
            f"half precision would round the steps away in {listing(narrow)}: call student.float()"
        )
    return trained


def _check_plain(student: nn.Module) -> None:
    """Weights are updated, copied and hashed where they lie, so each must be whole and there."""
    parameters = dict(student.named_parameters())
    causes = {
        "lazy, quantised or sharded": [
            name
            for name, x in parameters.items()
            if type(x) is not nn.Parameter or (x.dtype.itemsize == 1 and x.dim() > 1)
        ],
        "quantised": [
            name
            for name, module in student.named_modules()
            if hasattr(module, "_packed_params") or hasattr(module, "qweight")
        ],
        "frozen": [name for name, x in student.named_modules() if isinstance(x, FrozenDyadLinear)],
        "sharded": [name for name, x in parameters.items() if hasattr(x, "_fsdp_flattened")],
    }
    for cause, names in causes.items():
        if names:
            raise ValueError(
                f"cannot train weights that are {cause}: {listing(names)}. Load the student "
                "whole, in float32, and distil it first"
            )
