"""One stored result for each version of a model on each task, and its exported edge scores."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from dyadlib.kernels import record_backends
from dyadlib.lab import results, tables
from dyadlib.lab.circuit_curves import EDGES, GLOBAL, HEADS, PER_PROMPT, STUDY, VERSION, pack
from dyadlib.lab.files import write_atomically
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import Pair
from dyadlib.studies.circuits.anatomy import Anatomy
from dyadlib.studies.circuits.families import Family
from dyadlib.studies.circuits.fast_layers import speed_up
from dyadlib.studies.circuits.graph import Graph
from dyadlib.studies.circuits.measuring import Measurement, Sweep, measure
from dyadlib.studies.circuits.prompts import Prompt, encoder
from dyadlib.studies.circuits.settings import Settings
from dyadlib.studies.circuits.tasks import Task
from dyadlib.studies.circuits.traces import check_against_model
from dyadlib.studies.circuits.versions import Version

_STORED_EDGES = 160  # as many as a drawing can show


def study(run: Run, settings: Settings, family: Family, pair: Pair | None = None) -> list[Result]:
    """Measure what the run's folder lacks. A `pair` takes the place of the preset's own."""
    return list(each_result(run, settings, family, pair))


def each_result(
    run: Run, settings: Settings, family: Family, pair: Pair | None = None
) -> Iterator[Result]:
    for version in family.versions(run, pair):
        opened = cache(partial(_open, version))
        for task in family.tasks:
            who = {"model": family.name, "version": version.name, "task": task.name}
            how = {name: getattr(settings, name) for name in ("per_decade", "integration_steps")}
            yield run.results.get_or_run(
                STUDY,
                VERSION,
                {**who, **how, "weights": version.identity},
                settings.seed,
                [task.source, *version.data],
                partial(_compute, run, settings, who, task, version, opened),
                builds_on=version.builds_on,
            )
        opened.cache_clear()  # before the next version is trained


def recorded() -> list[Result]:
    return results.recorded(STUDY)


def scores_file(run: Run, who: dict[str, Any], key: str) -> Path:
    """Where a job left the score of every edge."""
    name = re.sub(r"\W+", "_", "{model:.40} {task:.40} {version:.40}".format(**who), flags=re.A)
    return run.out / "tables" / f"circuits_edge_scores_{name.strip('_')}_{key[:8]}.csv"


def _open(version: Version) -> tuple[Anatomy, Any]:
    model, tokenizer = version.load()
    return Anatomy(speed_up(model)), tokenizer


def _compute(
    run: Run,
    settings: Settings,
    who: dict[str, str],
    task: Task,
    version: Version,
    opened: Callable[[], tuple[Anatomy, Any]],
    key: str,
) -> dict[str, Any]:
    anatomy, tokenizer = opened()
    scored, ranking = (list(map(encoder(tokenizer), x)) for x in (task.scored, task.ranking))
    check_against_model(anatomy, scored[0])
    title, steps = "{model}, {version}, {task}".format(**who), 2 * len(scored) + len(ranking)
    with progress_bar(title, steps) as bar, record_backends() as used:
        how = settings.per_decade, settings.integration_steps
        found = measure(anatomy, scored, ranking, *how, bar.update)

    edges = _by_strength(anatomy.graph, found)
    write_atomically(scores_file(run, who, key), tables.to_csv(edges).encode())
    strongest = edges.head(_STORED_EDGES).itertuples(index=False)
    tested = slice(len(scored) if version.saw_ranking else None)
    return {
        **version.notes,
        "chance": _chance(scored[0]),
        "top_token": 100 * float(found.is_top[tested].float().mean()),
        "metrics": pack(torch.stack([found.clean, found.corrupted])[:, tested].cpu()),
        EDGES: _packed(found.edges),
        HEADS: _packed(found.heads),
        "head_scores": pack(found.head_scores.view(anatomy.graph.layers, -1).cpu()),
        "strongest_edges": [f"{source} {target} {x:.4g}" for source, target, x in strongest],
        "backends": sorted(used),
    }


def _by_strength(graph: Graph, found: Measurement) -> pd.DataFrame:
    order = found.edge_scores.abs().argsort(descending=True, stable=True)
    edges = pd.DataFrame(graph.names(order), columns=["source", "target"])
    return edges.assign(score=[float(f"{x:.6g}") for x in found.edge_scores[order].tolist()])


def _packed(sweep: Sweep) -> dict[str, Any]:
    curves = {PER_PROMPT: pack(sweep.per_prompt.cpu()), GLOBAL: pack(sweep.shared.cpu())}
    return {"counts": [" ".join(map(str, sweep.counts))], **curves}


def _chance(prompt: Prompt) -> float:
    if prompt.by_probability:
        return 50.0
    return 100 / (1 + len(prompt.wrong)) if prompt.wrong else 0.0
