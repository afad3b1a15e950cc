"""A model that others trained, and the versions made from it: each is fitted once, and kept."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn
from transformers import GenerationConfig

from dyadlib import DyadLinear, convert, distill
from dyadlib.lab.checkpoints import fit_once, sealed_notes
from dyadlib.lab.keys import Key
from dyadlib.lab.language_model import language_model_class
from dyadlib.lab.loading import load_model, quietly, save_model
from dyadlib.lab.parameters import ParameterError, blaming
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.results import Row
from dyadlib.lab.run import Run
from dyadlib.lab.scoring import context_length
from dyadlib.models.fitting.batches import Batch, count_tokens
from dyadlib.models.obstacles import find_obstacles
from dyadlib.models.pretrained import is_storable
from dyadlib.models.targets import select

_STATE = "state.safetensors"


@dataclass(frozen=True, repr=False)
class Version:
    """Give it to a job, as you would a `Pretrained`: the key then covers all that made it."""

    about: dict[str, Any]
    origin: Any  # a hash of the trained model, or how this version was made from that
    positions: int = field(compare=False)
    tokenizer: Callable[[], Any] = field(compare=False)
    load: Callable[[], Any] = field(compare=False)  # gives a new copy each time
    held: Any = field(default=None, compare=False)  # the trained model, or else its name
    read: Callable[[Any], Any] | None = field(default=None, compare=False)  # a name or a folder
    folder: Path | None = field(default=None, compare=False)  # of a fitted version

    @property
    def labels(self) -> dict[str, Any]:
        return self.about

    @property
    def original(self) -> Any:
        """The trained model itself, which must not be changed."""
        return self.read(self.held) if self.read and isinstance(self.held, str) else self.held

    @property
    def is_sample(self) -> bool:
        return any(source.is_sample for source in Key(self.origin).data)

    @classmethod
    def of(cls, trained: Any, tokenizer: Any, **labels: Any) -> "Version":
        if _mend_generation_settings(trained):
            print("The model's generation settings conflict, so its copies get the defaults.")
        key = str(Key(trained.eval().state_dict(), trained.config, tokenizer))
        positions, load = context_length(trained, tokenizer), partial(copy.deepcopy, trained)
        return cls(labels, key, positions, lambda: tokenizer, load, trained)

    def on_disk(self, name: str | Path, read: Callable[[Any], Any]) -> "Version":
        """The trained model with no copy in memory: each load is `read(name)`."""
        return replace(self, load=partial(read, name), held=str(name), read=read)

    def changed(self, arm: str, change: Callable[..., Any], **settings: Any) -> "Version":
        """`change(model, **settings)`, which is quick enough to be done at each load."""
        about, origin = self.about | settings | {"arm": arm}, (self.origin, change)
        load = partial(_changed, self, change, settings)
        return replace(self, about=about, origin=origin, load=load, folder=None)

    def kept(self, within: Path) -> "Version":
        """For a slow change that gives no rows: it is done at the first load, and saved."""
        folder = within / str(Key(self))

        def load() -> Any:
            fit_once(folder, lambda _: (self.load(), {}), partial(_save, self))
            return _load(self, folder, self.about)

        return replace(self, load=load)

    def fitted(self, run: Run, study: str, arm: str, fit: Any, **settings: Any) -> "Version":
        """A job: `fit(self, checkpoint, **settings)` gives a model and the rows of its fit."""
        job, arguments = run.job(study)(_fit), (self, arm, fit, settings)
        result = job.result(*arguments)
        folder = job.folder(result.key)

        def load() -> Any:
            if sealed_notes(folder) is None:
                job.rerun(*arguments)
            return _load(self, folder, result.settings)

        return replace(self, about=result.settings, origin=result, load=load, folder=folder)


def checkpoint(name: Any, check: Callable[[Any], object], parameter: str = "model") -> Version:
    """A language model's Hub id or folder. `check(model)` raises if it will not do."""
    with blaming(parameter):
        model, tokenizer = load_model(name, language_model_class, device="cpu")
        short = Path(str(name)).expanduser().resolve().name  # a path would reach the tables
        version = Version.of(model, tokenizer, model=short, arm="original")
        check(model)
    return version.on_disk(name, read_language_model)


def read_language_model(name: Any) -> Any:
    return load_model(name, language_model_class)[0]


def distil(start: Version, checkpoint: Path, data: Any, distill_tokens: int) -> tuple[Any, Any]:
    """A fit for `Version.fitted`, which goes on from `checkpoint` if it was cut short."""
    model, batches = start.load(), data.distillation(distill_tokens)

    def shown() -> Iterator[Batch]:
        for batch in batches:
            bar.update()
            yield batch

    title, steps = f"Distilling {start.labels['model']}", len(batches)
    with progress_bar(title, steps) as bar, warnings.catch_warnings(record=True) as caught:
        losses = distill(model, start.original, shown(), steps=steps, checkpoint=checkpoint)
    for warning in caught:  # without the path that Python would add to a notebook's output
        print(f"{title}: {warning.message}")
    curve = {"metric": "distillation curve", "step": list(range(1, steps + 1)), "value": losses}
    return model, [{"metric": "fitted tokens", "value": sum(map(count_tokens, batches))}, curve]


def block_layers(model: nn.Module, targets: str) -> dict[str, nn.Module]:
    """The layers that `convert` would swap."""
    chosen = select(model, targets, ())
    obstacles = find_obstacles(model, chosen)
    return {name: layer for name, layer in chosen.items() if name not in obstacles}


def has_dyad_layers(model: nn.Module) -> bool:
    return any(isinstance(module, DyadLinear) for module in model.modules())


def _changed(start: Version, change: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return change(start.load(), **settings)


def _fit(start: Version, arm: str, fit: Any, settings: dict[str, Any], folder: Path) -> list[Row]:
    def fit_with_notes(checkpoint: Path) -> tuple[Any, dict[str, Any]]:
        try:
            model, rows = fit(start, checkpoint, **settings)
        except ValueError as error:
            if str(error).startswith("calibration is too short"):
                raise ParameterError(f"raise calibration_tokens, or add data: {error}") from None
            raise
        return model, {"rows": rows}

    fit_once(folder, fit_with_notes, partial(_save, start))
    return (sealed_notes(folder) or {})["rows"]


def _mend_generation_settings(model: Any) -> bool:
    """Settings that conflict do load, but would stop the model from being saved."""
    try:
        if model.can_generate():
            model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config = GenerationConfig.from_model_config(model.config)
        return True
    return False


def _save(start: Version, model: Any, folder: Path) -> None:
    if start.read or (has_dyad_layers(model) and is_storable(model)):
        _mend_generation_settings(model)
        return save_model(model, folder, start.tokenizer())
    folder.mkdir()  # no config describes pruned blocks, or a class of the reader's own
    state = {name: x.contiguous().clone() for name, x in model.state_dict().items()}
    save_file(state, folder / _STATE)


def _load(start: Version, folder: Path, labels: dict[str, Any]) -> Any:
    if start.read:
        return start.read(folder)
    original = start.original
    if not (folder / _STATE).exists():
        with quietly():
            return type(original).from_pretrained(folder, dtype="float32").to(original.device)
    model, state = copy.deepcopy(original), load_file(folder / _STATE)
    shapes = {name: state[f"{name}.weight"].shape for name in block_layers(model, "mlp")}
    if any(len(shape) == 3 for shape in shapes.values()):
        convert(model, labels["n_dyad"], labels["variant"], init="keep")
    else:
        for name, (outputs, inputs) in shapes.items():
            model.set_submodule(name, nn.Linear(inputs, outputs, f"{name}.bias" in state))
    model.load_state_dict(state)
    return model.to(original.device).eval()
