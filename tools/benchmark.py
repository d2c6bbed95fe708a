#!/usr/bin/env python
"""Time fastvehicle beside fast-reid and other peers in one run, and print the ratios.

Needs `pip install ".[benchmark]"` and a C compiler, for fast-reid's Cython ranking. All inputs are
synthetic. The `gpu_` sections need a GPU, and give fast-reid mixed precision.

example: python tools/benchmark.py scoring extraction
"""

import argparse
import json
import tempfile
from importlib import import_module
from pathlib import Path

# Maps each section to the module of bench/ with its `benchmark_*` function. fastvehicle is not
# imported at module level: the peer's process imports this file again and must stay unpatched.
SECTIONS = {
    **dict.fromkeys(["scoring", "fusion", "correlation", "rerank", "startup"], "ranking"),
    **dict.fromkeys(["extraction", "training", "branches", "attributes", "dc"], "models"),
    **dict.fromkeys(["listing", "index", "scale"], "size"),
    **dict.fromkeys(["loader", "recipe"], "feeding"),
    **dict.fromkeys(["arrays", "lists"], "lists"),
    **dict.fromkeys(["refine", "refine_large", "link"], "refining"),
    "gpu_training": "gpu_training",
    "gpu_ranking": "gpu_ranking",
    "gpu_extraction": "gpu_extraction",
    "crops": "video",
    "page": "page",
    "sweep": "sweep",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    args = parser.parse_args()
    unknown_sections = set(args.sections) - SECTIONS.keys()
    if unknown_sections:
        parser.error(f"unknown section: {', '.join(unknown_sections)}")

    from bench.harness import Bench

    with tempfile.TemporaryDirectory() as directory, Bench(Path(directory)) as bench:
        print(bench.describe_machine())
        for name in args.sections or SECTIONS:
            print(f"\n{name}")
            module = import_module(f"bench.{SECTIONS[name]}")
            getattr(module, f"benchmark_{name}")(bench)
    if args.json:
        results = {"machine": bench.describe_machine(), "rows": bench.rows}
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
