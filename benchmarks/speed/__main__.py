"""Times cssl-jax beside a PyTorch baseline, and writes the medians and ratios as JSON.

Under `speedups`, each figure is PyTorch's time over ours. Leave the machine otherwise idle.
"""

import argparse
import datetime
import gc
import json
import os
import sys
import time
from typing import Any

import jax
import torch

from cssl_jax.errors import UserError
from cssl_jax.system import paths, process, storage

from . import embed_sizes, frozen, host_pipeline, host_step, linear_probe, queue_loss, steps
from .bench import Bench

PARTS = {
    "host_step": host_step.measure,
    "paper_step": steps.paper,
    "small_step": steps.small,
    "adapt_step": steps.adapt,
    "queue_loss": queue_loss.measure,
    "host_pipeline": host_pipeline.measure,
    "linear_probe": linear_probe.measure,
    "mae_step": steps.mae,
    "simmim_step": steps.simmim,
    "frozen": frozen.measure,
    "embed_sizes": embed_sizes.measure,
}


def main() -> None:
    process.keep_freed_memory()  # As the command does. PyTorch gains from it too.
    parser = argparse.ArgumentParser("launch/benchmark.sh", description=__doc__)
    parser.add_argument("--out", required=True, metavar="FILE.json", help="renewed after each part")
    parser.add_argument("--only", default=",".join(PARTS), help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, whose times mean nothing")
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="of both sides; auto is bfloat16 on a GPU",
    )
    parser.add_argument(
        "--compile-seconds",
        type=float,
        metavar="S",
        help="how long torch.compile may take in each part, in place of its own limit; 0 for none",
    )
    arguments = parser.parse_args()
    names = arguments.only.split(",")
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")

    # The two libraries share one GPU. Both read these when they first use it.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        bench = Bench.here(arguments.smoke, arguments.precision, arguments.compile_seconds)
        run(bench, names, arguments.out)
    except UserError as error:
        sys.exit(f"Error: {error}")


def run(bench: Bench, names: list[str], out: str) -> None:
    today = datetime.date.today().isoformat()
    results: dict[str, Any] = {"speedups": {}, "date": today, **bench.describe(), "parts": {}}

    def write() -> None:
        try:
            storage.write_bytes(paths.locate(out), f"{json.dumps(results, indent=2)}\n".encode())
        except OSError as error:
            raise UserError(f"{out} cannot be written ({error}). Choose another --out.") from error

    write()
    for name in names:
        start = time.perf_counter()
        part = PARTS[name](bench)
        took = round(time.perf_counter() - start)
        results["speedups"][name] = part.pop("speedup")
        results |= {key: part.pop(key) for key in ("glad_overhead", "queue_memory") if key in part}
        results["parts"][name] = part | {"took_seconds": took}
        write()
        medians = ", ".join(f"{side} {seconds:.3g} s" for side, seconds in part["medians"].items())
        print(f"{name}: {results['speedups'][name]:.2f}× ({medians}), in {took} s", flush=True)
        if "not_compiled" in part:
            print(f"  Without torch.compile: {part['not_compiled']}", flush=True)

        jax.clear_caches()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
