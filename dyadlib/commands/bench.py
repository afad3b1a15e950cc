"""`dyadlib bench`: time the layer beside dense and the paper's two forms."""

import argparse
import json
import sys
from contextlib import redirect_stdout

import torch

from dyadlib.lab import bench, deadline

HELP = "time DYAD beside the fastest dense layer on this CPU, in about four minutes, or on a GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every timing as JSON")
    parser.add_argument("--gpu", action="store_true", help="test and time it on the GPU")
    parser.add_argument("--out", metavar="DIR", help="for the GPU's results (default: runs/gpu)")
    parser.add_argument("--minutes", metavar="M", type=float, help="with --gpu: stop by then")


def run(args: argparse.Namespace) -> int:
    if args.gpu:
        with deadline.within(args.minutes):
            return _run_on_gpu(args)
    if args.out is not None or args.minutes is not None:
        option = "--minutes" if args.out is None else "--out"
        raise ValueError(f"{option} needs --gpu: on a CPU nothing is stored, so redirect --json")
    result = bench.measure()
    print(json.dumps(result, indent=1) if args.json else bench.render(result))
    return 0


def _run_on_gpu(args: argparse.Namespace) -> int:
    from dyadlib.lab import gpu_bench, gpu_report
    from dyadlib.lab.results import Result, tidy
    from dyadlib.lab.run import output_folder

    plan, out, status = gpu_bench.Plan(), output_folder("gpu", args.out), 0
    if plan.timer.device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"--gpu needs a CUDA device, and torch {torch.__version__} finds none")
    results: dict[str, Result] = {}
    try:
        with redirect_stdout(sys.stderr), deadline.interrupting():
            gpu_bench.measure(plan, out, results)
    except (deadline.OutOfTime, KeyboardInterrupt) as stop:
        print(f"Stopped: {str(stop) or 'interrupted'}. The same command goes on.", file=sys.stderr)
        status = deadline.WORK_LEFT if isinstance(stop, deadline.OutOfTime) else 1
    folder, rows = out / "results" / "gpu", tidy(results.values())
    if args.json:
        print(f"[{','.join((folder / f'{x.key}.json').read_text() for x in results.values())}]")
    elif results:
        print(gpu_report.report(rows))
    print(f"{len(results)} results are in {folder}", file=sys.stderr)
    return status or int("failed" in set(rows.get("outcome", ())))
