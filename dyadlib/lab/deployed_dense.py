"""Dense ReLU blocks as people serve them: with weights packed once, or quantised.

Each function takes blocks of (Linear, ReLU, Linear), and gives one call that runs them in a row.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dyadlib.lab.int8 import int8_runs_on
from dyadlib.lab.precision import has_bfloat16

Served = Callable[[Tensor], Tensor]


def peers(blocks: Sequence[Any], tokens: int, dtype: torch.dtype) -> dict[str, Served]:
    """Every way that this machine has to serve these float32 blocks in float32, bf16 or int8."""
    has_onnx = all(map(find_spec, ("onnx", "onnxruntime")))
    found: dict[str, Served] = {}
    if dtype is torch.int8:
        if int8_runs_on(torch.device("cpu")):
            found["torch, int8"] = torch_int8(*blocks)
        return found | ({"ONNX Runtime, int8": _onnx(blocks, True)} if has_onnx else {})
    found["F.linear"] = nn.Sequential(*blocks)
    if torch.backends.mkldnn.is_available():
        found["oneDNN, packed"] = _packed(blocks, partial(by_onednn, tokens=tokens))
    if torch.backends.mkl.is_available():
        found["MKL, packed"] = _packed(blocks, partial(_mkl, tokens=tokens))
    if has_onnx:
        found["ONNX Runtime"] = _onnx(blocks, False)
    if dtype is torch.bfloat16:
        found = {f"{name}, widened": partial(_widened, way) for name, way in found.items()}
        if has_bfloat16(torch.device("cpu")):
            found["oneDNN, packed"] = _packed(
                blocks, partial(by_onednn, tokens=tokens, dtype=dtype)
            )
    return found


def _widened(way: Served, x: Tensor) -> Tensor:
    return way(x.float()).to(x.dtype)


def _packed(blocks: Sequence[Any], pack: Callable[[nn.Linear, bool], Served]) -> Served:
    steps = [pack(layer, layer is block[0]) for block in blocks for layer in block[::2]]
    return lambda x: reduce(lambda hidden, step: step(hidden), steps, x)


def by_onednn(layer: nn.Linear, relu: bool, tokens: int, dtype: Any = torch.float32) -> Served:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), tokens)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    rest: Any = bias, "relu" if relu else "none", [], ""
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, *rest)


def _mkl(layer: nn.Linear, relu: bool, tokens: int) -> Served:
    weight, bias = layer.weight.detach(), layer.bias.detach()
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, tokens)

    def run(x: Tensor) -> Tensor:
        y = torch.ops.mkl._mkl_linear(x, packed, weight, bias, tokens)
        return y.relu_() if relu else y

    return run


def torch_int8(*parts: nn.Module) -> Any:
    quantization: Any = torch.ao.quantization
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return quantization.quantize_dynamic(
            nn.Sequential(*parts), {nn.Linear: quantization.per_channel_dynamic_qconfig}
        )


def _onnx(blocks: Sequence[Any], quantised: bool) -> Served:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    model, options = _onnx_model(blocks), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as torch's do, but must not go on into a rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if quantised:
        with tempfile.TemporaryDirectory() as folder:
            before = logging.root.manager.disable
            logging.disable(logging.WARNING)  # its advice to preprocess a graph that needs none
            try:
                # With all eight bits its sums saturate on CPUs without VNNI.
                path = Path(folder, "int8.onnx")
                quantize_dynamic(model, path, per_channel=True, reduce_range=True)
            finally:
                logging.disable(before)
            content = path.read_bytes()
    else:
        content = model.SerializeToString()
    runtime = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(runtime.run(None, {"0": x.numpy()})[0])


def _onnx_model(blocks: Sequence[Any]) -> Any:
    """Each value is named by the number of nodes before it."""
    from onnx import TensorProto, helper, numpy_helper

    steps: list[tuple[Any, ...]] = []
    for up, _, down in blocks:
        steps += [("MatMul", up.weight.T), ("Add", up.bias), ("Relu",)]
        steps += [("MatMul", down.weight.T), ("Add", down.bias)]
    nodes, weights = [], []
    for index, (operator, *tensors) in enumerate(steps):
        own = [numpy_helper.from_array(x.detach().numpy(), f"weight{index}") for x in tensors]
        inputs = [str(index), *(weight.name for weight in own)]
        nodes.append(helper.make_node(operator, inputs, [str(index + 1)], f"node{index}"))
        weights += own
    shape = ["tokens", blocks[0][0].in_features]
    x, y = (
        helper.make_tensor_value_info(str(n), TensorProto.FLOAT, shape) for n in (0, len(nodes))
    )
    graph = helper.make_graph(nodes, "blocks", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
