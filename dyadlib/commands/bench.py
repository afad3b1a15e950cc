"""`dyadlib bench`: time the layer beside dense and the paper's two forms."""

import argparse
import json
import sys

HELP = "time DYAD beside the fastest dense layer on this CPU, in two or three minutes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every timing, as one object")


def run(args: argparse.Namespace) -> int:
    from dyadlib.lab.timing import keep_freed_memory
    from dyadlib.studies.speed import bench, bench_text

    reuses_memory = keep_freed_memory()
    result = bench.measure(bench.Sizes(), lambda title: print(f"Timing: {title}", file=sys.stderr))
    result["allocator_keeps_freed_memory"] = reuses_memory
    print(json.dumps(result, indent=1) if args.json else bench_text.render(result))
    return 0
