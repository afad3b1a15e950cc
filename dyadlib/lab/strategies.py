"""The Trainer for one process, for DDP and for FSDP. Each resumes the others' checkpoints."""

import copy
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import cross_entropy
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import SAFE_WEIGHTS_NAME

from dyadlib.lab.checkpoints import filling
from dyadlib.lab.rivals import RIVAL_LAYERS
from dyadlib.lab.team import Team
from dyadlib.layer import DyadLinear


def trainer_class(team: Team) -> type["_ResumableTrainer"]:
    if team.size == 1:
        return _ResumableTrainer
    return _ShardedTrainer if team.fsdp else _ParallelTrainer


class _ResumableTrainer(Trainer):
    dyad_rate = 1.0

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimiser = super().create_optimizer(model)
        if is_new and self.dyad_rate != 1:
            layers = (self.model if model is None else model).modules()  # type: ignore[union-attr]
            weights = dict.fromkeys(m.weight for m in layers if isinstance(m, DyadLinear))
            for group in optimiser.param_groups:
                group["params"] = [weight for weight in group["params"] if weight not in weights]
            rate = self.args.learning_rate * self.dyad_rate
            decay = self.args.weight_decay / self.dyad_rate  # AdamW multiplies it by the rate
            optimiser.add_param_group({"params": list(weights), "lr": rate, "weight_decay": decay})
        return optimiser

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with filling(Path(str(self.args.output_dir), f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        training: Any = self.model
        if any(isinstance(layer, RIVAL_LAYERS) for layer in training.modules()):
            # No config describes these layers. Only OPT has them, and it renames no weight.
            load_model(training, Path(resume_from_checkpoint, SAFE_WEIGHTS_NAME))
            return
        # GPT-NeoX saves its head under another name, which only from_pretrained knows. The
        # Trainer's own loader warns, and goes on with an untrained head.
        saved = type(training).from_pretrained(resume_from_checkpoint)
        training.load_state_dict(saved.state_dict())


class _ParallelTrainer(_ResumableTrainer):
    """Each process takes an equal share of every batch."""

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # The Trainer seeds all processes alike, which would give every share one dropout mask.
        place = [self.args.seed, self.args.process_index, self.state.global_step]
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        return super().training_step(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Each step seeds itself, so there is nothing to save, and only the leader writes."""

    @torch.no_grad()
    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        # The last batch is filled up with repeats, which only a loss for each block can leave out.
        model: Any = self.model
        model.eval()
        losses = []
        for batch in dataloader:
            ids = batch["input_ids"]
            logits = model(input_ids=ids).logits[:, :-1].float()
            of_tokens = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
            losses.append(self.accelerator.gather_for_metrics(of_tokens.view(len(ids), -1).mean(1)))
        of_blocks = torch.cat(losses)
        metrics = {"eval_loss": of_blocks.mean().item()}
        return EvalLoopOutput(np.empty(0), None, metrics, num_samples=len(of_blocks))


class _ShardedTrainer(_ParallelTrainer):
    """Trains a sharded copy, and gathers it into the leader's model to save and at the end.

    It calls `fully_shard` itself because the Trainer's own FSDP turns into DDP on CPUs.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            # OPT's blocks return views, which would matter only if they were edited in place.
            warnings.filterwarnings("ignore", r".*\(FSDPOPTDecoderLayer\) returned a view")
            output = super().train(*args, **kwargs)
        self._gather_weights()
        return output

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model stays on the CPU: `fully_shard` moves one block at a time."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # By now a checkpoint's weights are loaded, and the optimiser is not yet made.
        self._whole = self.model
        if self.is_world_process_zero():
            self.model = self.model_wrapped = copy.deepcopy(self._whole)
        _shard(self.model, self.args.device.type, self.args.world_size)
        self.is_distributed_loading_by_transformers = True  # the Trainer then adds no DDP
        return super()._prepare_for_training(*args, **kwargs)

    @torch.no_grad()
    def _gather_weights(self) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # an evaluation leaves the outermost module's weights whole
        for name, parameter in self.model.named_parameters():
            if (whole := self._on_leader(parameter)) is not None:
                self._whole.get_parameter(name).copy_(whole)

    def _on_leader(self, tensor: Tensor) -> Tensor | None:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return whole.cpu() if self.is_world_process_zero() else None

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        self._gather_weights()
        if self.is_world_process_zero():
            self._whole.save_pretrained(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saved = self.optimizer.state_dict()
        saved["state"] = {
            index: {name: self._on_leader(tensor) for name, tensor in state.items()}
            for index, state in saved["state"].items()
        }
        if self.is_world_process_zero():
            torch.save(saved, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        for parameter, state in self.optimizer.state.items():
            layout = parameter.device_mesh, parameter.placements
            for name, tensor in state.items():
                if tensor.ndim:  # not the count of steps
                    state[name] = distribute_tensor(tensor, *layout, src_data_rank=None)


def _shard(model: Any, device_type: str, processes: int) -> None:
    """Shard each transformer block as one unit, and the rest of the model as another."""

    def placement(parameter: nn.Parameter) -> Shard:
        # A DYAD weight has only 2 * n_dyad blocks, too few for many processes: split their rows.
        return Shard(1 if parameter.ndim == 3 and parameter.shape[1] % processes == 0 else 0)

    mesh = init_device_mesh(device_type, (processes,))
    blocks = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=placement)
