"""Holds `embed`'s features on this device to those of the run's export in PyTorch, on the CPU."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

_COMPARED = 64
_TOLERANCE = 1e-3  # Of the largest feature. A GPU's TF32 would exceed it.


def command(*arguments: object) -> str:
    whole = [sys.executable, "-m", "cssl_jax.main", *map(str, arguments), "--overwrite"]
    return subprocess.check_output(whole, text=True)


def main(run: Path, photos: Path, out: Path) -> int:
    features, weights, script = (out.with_suffix(end) for end in (".npz", ".safetensors", ".py"))
    command("embed", run, photos, f"--out={features}")
    script.write_text(command("export", run, f"--out={weights}"))
    exported, ours = runpy.run_path(str(script)), np.load(features)
    views = [exported["preprocess"](Image.open(path)) for path in ours["paths"][:_COMPARED]]
    with torch.no_grad():
        theirs = exported["model"](torch.stack(views)).numpy()
    error = float(abs(ours["features"][:_COMPARED] - theirs).max() / abs(theirs).max())
    out.write_text(json.dumps({"images": len(ours["paths"]), "relative_error": error}))
    return int(not error <= _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
