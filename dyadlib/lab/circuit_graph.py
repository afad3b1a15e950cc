"""A Hugging Face decoder as a graph of edges, taken apart so that each head has its own inputs.

Norms, MLPs and rotary positions are the model's own. The attention's projections are applied here,
a head at a time. A dense model attends through open gates, so that its pairs can be closed too.
"""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dyadlib.lab.fast_layers import FastConv1D, FastLinear, hasten, product
from dyadlib.lab.language_model import check_plain_head
from dyadlib.layer import DyadLinear
from dyadlib.models.gated_attention.gate import Gate, gated_attention

# The layers and the last norm. In a layer: its two norms and its attention. In that: the
# projection of its output, and then those of its queries, keys and values, or one of all three.
_NORMS, _FINAL = "input_layernorm post_attention_layernorm", "final_layer_norm"
_APART = "q_proj k_proj v_proj"
_NAMES = {
    "gpt2": "h ln_f ln_1 ln_2 attn c_proj c_attn",
    "gpt_neox": f"layers {_FINAL} {_NORMS} attention dense query_key_value",
    "opt": f"layers {_FINAL} self_attn_layer_norm {_FINAL} self_attn out_proj {_APART}",
} | dict.fromkeys(("llama", "olmo", "nanochat"), f"layers norm {_NORMS} self_attn o_proj {_APART}")


class Graph:
    """Values on edges are (targets, sources) matrices, of which `is_edge` marks the real entries.

    The sources are the embedding, and then each layer's heads and its MLP. The targets are each
    layer's queries, keys, values and MLP, and then the logits. The heads of one of the `groups`
    share a key and a value, as in a5.0-2.k. If `is_parallel`, no MLP reads its own layer's heads.
    """

    def __init__(self, layers: int, heads: int, groups: int, is_parallel: bool = False) -> None:
        self.layers, self.heads, self.groups, self.is_parallel = layers, heads, groups, is_parallel
        self.inputs, size = heads + 2 * groups, heads // groups  # of a layer's attention
        shared = [f"{n}-{n + size - 1}" if size > 1 else f"{n}" for n in range(0, heads, size)]
        self.sources, self.targets, self.reach = ["embedding"], list[str](), list[int]()
        for layer in range(layers):
            own, before = [f"a{layer}.{head}" for head in range(heads)], len(self.sources)
            self.sources += [*own, f"m{layer}"]
            keys_and_values = [f"a{layer}.{group}.{part}" for part in "kv" for group in shared]
            self.targets += [*(f"{head}.q" for head in own), *keys_and_values, f"m{layer}"]
            self.reach += [*[before] * self.inputs, before if is_parallel else before + heads]
        self.targets.append("logits")
        self.reach.append(len(self.sources))  # how many of the sources each target reads
        self.is_edge = torch.arange(len(self.sources)) < torch.tensor(self.reach)[:, None]
        self.edges = sum(self.reach)

    def matrix(self, values: Tensor) -> Tensor:
        """(..., edges) to (..., targets, sources), with zeros where there is no edge."""
        is_edge = self.is_edge.to(values.device)
        return values.new_zeros(*values.shape[:-1], *is_edge.shape).masked_scatter_(is_edge, values)

    def names(self) -> list[tuple[str, str]]:
        """Each edge's source and target."""
        return [(self.sources[x], self.targets[y]) for y, x in self.is_edge.nonzero().tolist()]


class Block:
    """One layer. Streams are (rows, positions, width), and heads add an axis before the last."""

    def __init__(self, layer: Any, names: list[str], family: str, graph: Graph) -> None:
        self.graph = graph
        self._norm, mlp_norm, self._attention = (getattr(layer, name) for name in names[:3])
        mlp = [layer.fc1, layer.activation_fn, layer.fc2] if family == "opt" else [layer.mlp]
        self.mlp = nn.Sequential(mlp_norm, *mlp)
        self._out, *inputs = (_dense(getattr(self._attention, name)) for name in names[3:])
        joined = [x[0] if len(x) == 1 else torch.cat(x) for x in zip(*inputs, strict=True)]
        if family == "gpt_neox":  # it stores each head's query, key and value together
            by_head = (x.unflatten(0, (graph.heads, 3, -1)) for x in joined)
            joined = [x.transpose(0, 1).flatten(0, 2) for x in by_head]
        self._weight, self._bias = joined
        code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        self._rotate: Any = getattr(code, "apply_rotary_pos_emb", None)
        all_open = Gate(graph.heads, len(self._weight) // graph.inputs, relative=False)
        all_open.to(self._weight).eval().requires_grad_(False)
        self.gate = getattr(self._attention, "gate", all_open)

    def project(self, stream: Tensor) -> Tensor:
        """Queries, keys and values of one stream: (rows, inputs, positions, head width)."""
        parts = product(self._norm(stream), self._weight, self._bias)
        return parts.unflatten(-1, (self.graph.inputs, -1)).transpose(1, 2)

    def project_each(self, streams: Tensor) -> Tensor:
        """As `project`, with a stream for each input: (inputs, rows, positions, width)."""
        inputs, rows, positions, width = streams.shape
        normed, weight = (x.reshape(inputs, -1, width) for x in (self._norm(streams), self._weight))
        parts = torch.baddbmm(self._bias.view(inputs, 1, -1), normed, weight.mT)
        return parts.view(inputs, rows, positions, -1).transpose(0, 1)

    def attend(self, parts: Tensor, places: Any, earlier: Any = None) -> tuple[Tensor, Any]:
        """The heads' results, and their keys and values. `earlier` has those of a shared start."""
        attention, (mask, *rotation) = self._attention, places
        if (clip := getattr(attention.config, "clip_qkv", None)) is not None:
            parts = parts.clamp(-clip, clip)
        query, key, value = parts.split([self.graph.heads, *[self.graph.groups] * 2], 1)
        if rotation:
            query, key = self._rotate(query, key, *rotation)
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        if earlier is not None:
            old_key, old_value = (x.expand(len(key), -1, -1, -1) for x in earlier)
            key, value = torch.cat([old_key, key], 2), torch.cat([old_value, value], 2)
        gated = SimpleNamespace(gate=self.gate, training=False)
        heads, _ = gated_attention(gated, query, key, value, mask, attention.scaling)
        return heads, (key, value)

    def write_each(self, heads: Tensor) -> Tensor:
        """What each head adds to the stream, less the bias: (rows, heads, positions, width)."""
        weight = self._out[0].unflatten(1, (self.graph.heads, -1))
        return torch.einsum("rphc,whc->rhpw", heads, weight)

    def finish(self, stream: Tensor, heads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The MLP's input (a view, with a gradient of its own), its output and the next stream."""
        attended = stream + product(heads.flatten(2), *self._out)
        read = (stream if self.graph.is_parallel else attended)[:]
        return read, (written := self.mlp(read)), attended + written


class Anatomy:
    """The parts of a model, which it freezes and puts on faster operators."""

    def __init__(self, model: Any) -> None:
        config, family = model.config, model.config.model_type
        if family not in _NAMES:
            raise ValueError(f"{family} has no edge graph here, but {', '.join(_NAMES)} have")
        if not getattr(config, "do_layer_norm_before", True):
            raise ValueError("its stream is normalised after each block, so is no sum of outputs")
        check_plain_head(model)
        self.model, self.family = hasten(model).eval().requires_grad_(False), family
        for layer in model.modules():
            if isinstance(layer, FastConv1D):  # the same values, laid out as a product wants them
                layer.weight.data = layer.weight.data.T.contiguous().T
        self._body = body = model.base_model.decoder if family == "opt" else model.base_model
        layers, final_norm, *names = _NAMES[family].split()
        self.device, self.width = model.device, config.hidden_size
        heads = config.num_attention_heads
        groups = getattr(config, "num_key_value_heads", None) or heads
        is_parallel = getattr(config, "use_parallel_residual", False)
        self.graph = Graph(config.num_hidden_layers, heads, groups, is_parallel)
        self.blocks = [Block(layer, names, family, self.graph) for layer in getattr(body, layers)]
        self.gates = nn.ModuleList(block.gate for block in self.blocks)  # for `watching_gates`
        last = [getattr(body, name, None) for name in (final_norm, "project_out")]
        self.logits = nn.Sequential(*filter(None, last), model.get_output_embeddings())

    def embed(self, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The first stream, and what attention needs of its places: a mask, and any rotation."""
        body, length, stream = self._body, ids.shape[1], self.model.get_input_embeddings()(ids)
        places, rotation = torch.arange(length, device=ids.device)[None], ()
        if self.family == "gpt2":
            stream = stream + body.wpe(places)
        elif self.family == "opt":
            stream = stream if body.project_in is None else body.project_in(stream)
            stream = stream + body.embed_positions(None, position_ids=places)
        else:
            stream = body.norm(stream) if self.family == "nanochat" else stream
            rotation = body.rotary_emb(stream, places)
        mask = stream.new_full((1, 1, length, length), torch.finfo(stream.dtype).min).triu(1)
        return stream, [mask, *rotation]


def _dense(layer: Any) -> tuple[Tensor, Tensor]:
    """A projection's weight, (out, in), and its bias."""
    layer = layer.to_dense() if isinstance(layer, DyadLinear) else layer
    if type(layer) not in (nn.Linear, FastLinear, FastConv1D):
        raise ValueError(
            f"an attention projection is a {type(layer).__name__}, which cannot be split into "
            "heads: merge any adapters, and load the model unquantised"
        )
    weight = (layer.weight.T if isinstance(layer, FastConv1D) else layer.weight).detach()
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
