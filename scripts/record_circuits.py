"""Record the cpu preset of sparse attention and circuits in data/results, a result at a time.

For each model, run `sparse` and then `circuits` on one machine, since weights are never committed.
The same goes for `push` and `circuits --version sparser`. `matched`, `longer`, `dyad` and
`circuits --version original` run on any. What data/results holds is not run again. Processes, each
with OMP_NUM_THREADS=1, share out a stage. Afterwards run scripts/redraw.py.
"""

import argparse
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from record_study import PRESET, RECORDED, keep, unclaimed

from dyadlib.lab.circuit_curves import CONTROL, CONVERTED, ORIGINAL, SPARSE, SPARSER, STUDY, TASKS
from dyadlib.lab.results import Result, read_result
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import preset_models, sparsified_pair
from dyadlib.lab.sparsifying.pair import CONTROL_STUDY, SPARSE_STUDY, has_weights
from dyadlib.lab.sparsifying.recipes import choose_recipe
from dyadlib.lab.timing import keep_freed_memory
from dyadlib.studies import circuits, sparse_attention
from dyadlib.studies.circuits.jobs import each_result
from dyadlib.studies.circuits.versions import trained
from dyadlib.studies.sparse_attention import scores
from dyadlib.studies.sparse_attention.outcome import Outcome

PUSH = {"margin": 0.3, "steps": 800}
MATCHED = {"control_steps": 512, "steps": 512}  # so that both models see the same batches
LONGER = {"control_steps": 2400, "steps": 768}  # the control passes over the text twice
TRAINING_STAGES: dict[str, Any] = {"sparse": {}, "push": PUSH, "matched": MATCHED, "longer": LONGER}
VERSIONS = (ORIGINAL, SPARSE, CONTROL)
INTEGRATION_STEPS = (0, 5)  # both are recorded, since trials favoured neither


def held(study: str, model: str, **settings: Any) -> list[Result]:
    """What the record holds of a model with these settings."""
    wanted = {"model": model.rpartition("/")[2].strip("<>"), **settings}.items()
    results = map(read_result, sorted((RECORDED / study).glob("*.json")))
    return [each for each in results if wanted <= each.settings.items()]


def held_pair(model: str, **changes: Any) -> list[Result]:
    """The sparse models of that margin and length of control, each followed by its scores."""
    recipe, scored = choose_recipe(PRESET, model, **changes), held(scores.STUDY, model)
    alike = {"margin": recipe.margin, "control_steps": recipe.control_steps}
    return [
        result
        for training in held(SPARSE_STUDY, model, **alike)
        for result in (training, *(each for each in scored if training.key in each.builds_on))
    ]


def drop(results: Iterable[Result]) -> None:
    for result in results:
        (RECORDED / result.study / f"{result.key}.json").unlink()
        print(f"{result.study}/{result.key}: removed, as it is of other weights", flush=True)


def record_pair(run: Run, model: str, again: bool, **changes: Any) -> None:
    """With `changes`, it is a side run. The circuits of one at another margin are SPARSER's."""
    if not again and any(each.study == scores.STUDY for each in held_pair(model, **changes)):
        print(f"{model}: recorded already. --replace would train it again", flush=True)
        return
    pair = sparsified_pair(run, model, **changes)
    control, training = pair.results
    scored = scores.score_pair(run, pair, sparse_attention.choose_settings(PRESET).scoring)
    # A control has the same key on every machine, so a side run must not overwrite the preset's.
    is_borrowed = bool(changes) and "control_steps" not in changes
    if not (is_borrowed and control.key in {each.key for each in held(CONTROL_STUDY, model)}):
        keep(run, [control])
    keep(run, [training, scored])
    drop(each for each in held_pair(model, **changes) if each.key not in (training.key, scored.key))
    made = {} if changes else {CONTROL: control, SPARSE: training}
    if "margin" in changes:
        made[SPARSER] = training
    for version, result in made.items():
        found = held(STUDY, model, version=version)
        drop(each for each in found if each.settings["weights"] != result.numbers["weights"])
    others = sparse_attention.recorded_outcomes()
    print(sparse_attention.answer(Outcome(training, scored), others), flush=True)


def holds_recorded_weights(run: Run, model: str, **changes: Any) -> bool:
    needed = held(SPARSE_STUDY, model, **asdict(choose_recipe(PRESET, model, **changes)))
    if not changes:  # a side run's control need not be the record's
        parents = {key for each in needed for key in each.builds_on}
        needed += [each for each in held(CONTROL_STUDY, model) if each.key in parents]
    return len(needed) == (1 if changes else 2) and all(has_weights(run, each) for each in needed)


def record_circuits(run: Run, model: str, version: str, tasks: Iterable[str], steps: int) -> None:
    how = {"integration_steps": steps}
    planned = circuits.choose_settings(PRESET)
    done = {each.settings["task"] for each in held(STUDY, model, version=version, **how)}
    missing = [task for task in tasks if task in planned.plan()[model] and task not in done]
    kind, changes = (SPARSE, PUSH) if version == SPARSER else (version, {})
    if not missing or kind not in planned.of(model):
        return
    again = f"`{'push' if changes else 'sparse'}` first, with --replace to record other weights"
    if kind in (CONTROL, SPARSE) and not holds_recorded_weights(run, model, **changes):
        raise SystemExit(f"{run.out} lacks the weights of the recorded sparse {model}: run {again}")
    settings = circuits.choose_settings(PRESET, versions=kind, tasks=missing, **how)
    (family,) = circuits.load_families(settings)
    if changes:
        pushed = replace(trained(sparsified_pair(run, model, **changes), SPARSE), name=version)
        family = replace(family, versions=lambda run, pair: iter([pushed]))
    trainings = held(CONTROL_STUDY, model) + held(SPARSE_STUDY, model)
    recorded = {each.numbers["weights"] for each in trainings}
    for result in each_result(run, settings, family):
        # A side run's control, if lost and trained again, leads to another model.
        if kind in (CONTROL, SPARSE) and result.settings["weights"] not in recorded:
            raise SystemExit(f"this {version} {model} is not the recorded one: run {again}")
        keep(run, [result])
        who = "{model}, {version}, {task}, {integration_steps} integration steps"
        print(f"{who.format(**result.settings)}: recorded", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=(*TRAINING_STAGES, "circuits", "dyad"))
    parser.add_argument("--model", default="", help='part of a name: "gpt2" or "smollm2"')
    parser.add_argument("--task", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--version", nargs="+", choices=(*VERSIONS, SPARSER), default=VERSIONS)
    parser.add_argument(
        "--steps", nargs="+", type=int, default=INTEGRATION_STEPS, help="of integration"
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="of a stage that trains: record new weights, and remove all results of the old ones",
    )
    parser.add_argument("--out", help="the folder to work in (default: runs/cpu)")
    args = parser.parse_args()
    models = [name for name in preset_models(PRESET) if args.model.lower() in name.lower()]
    if not models:
        parser.error(f"--model must be part of {' or '.join(preset_models(PRESET))}")

    run = Run.start(PRESET, args.out)
    keep_freed_memory()
    if args.stage in TRAINING_STAGES:
        for model in unclaimed(run, args.stage, models):
            record_pair(run, model, args.replace, **TRAINING_STAGES[args.stage])
    else:
        versions = CONVERTED if args.stage == "dyad" else args.version
        jobs = product(args.steps, models, versions, [args.task])
        for steps, model, version, tasks in unclaimed(run, STUDY, jobs):
            record_circuits(run, model, version, tasks, steps)


if __name__ == "__main__":
    main()
