"""`dyadlib pretrain`: train the pretraining notebook's models, in one process or in several."""

import argparse
from typing import TYPE_CHECKING

from dyadlib.commands.reproduce import add_run_options, parse_value, print_forecast

if TYPE_CHECKING:
    from dyadlib.lab.team import Team

HELP = "train the models that the notebooks then reuse; runs under torchrun or accelerate launch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "set only, seeds, steps or learning_rate, as in the notebook")
    parser.add_argument(
        "--corpus", metavar="FILE_OR_FOLDER", help="train on your own text (default: BabyLM)"
    )
    parser.add_argument(
        "--fsdp", action="store_true", help="shard each model over the processes (default: DDP)"
    )


def run(args: argparse.Namespace) -> int:
    from dyadlib.lab.team import join_team
    from dyadlib.lab.training import assisted_by, follow

    with join_team(args.fsdp) as team:
        if team.leads:
            with assisted_by(team):
                _lead(args, team)
        else:
            follow(team)
    return 0


def _lead(args: argparse.Namespace, team: "Team") -> None:
    from dyadlib.lab.run import Run
    from dyadlib.lab.runner import make_plan
    from dyadlib.lab.training import pretrained_models

    given = {name: parse_value(text) for name, text in args.parameters}
    request = make_plan(["pretraining"], args.preset, args.out, given)
    (parameters,) = request.notebooks.values()
    if args.corpus is not None and parameters.setdefault("corpus", args.corpus) != args.corpus:
        raise ValueError("--corpus and -p corpus disagree: give one of them")
    print(f"Pretraining at {request.preset}: {team}.", flush=True)
    print_forecast(request, team.size)
    for model in pretrained_models(Run(request.preset, request.out), team=team, **parameters):
        (source,), loss = model.result.data, model.result.numbers["validation_loss"]
        text = f"SAMPLE: {source.name}" if source.is_sample else source.name
        print(f"{model.label}, seed {model.seed}: validation loss {loss:.4f} ({text})")
        print(f"  {model.folder}")
