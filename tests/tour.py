"""Runs the notebook at a tiny size. As a script, it does so among Colab's packages:

python tests/tour.py ENVIRONMENT
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
import tiny

from cssl_jax.runs.run import Run

ROOT = Path(__file__).parents[1]
# Colab's kernel has imported these before the first cell.
PRELOADED = "import matplotlib.pyplot, numpy, pandas, PIL.Image"
# In place of the public model, which tests/test_quick_start.py downloads.
TINY_ENCODER = " ".join(
    f"--config.{each}"
    for each in [
        "encoder.init_from=",
        "encoder.name=resnet18",
        "encoder.pooling=mean",
        "encoder.depths=1",
        "encoder.width=6",
        "data.image_size=8",
        "data.mean=0,0,0",
        "data.std=1,1,1",
        "evaluation.methods=knn",
        "evaluation.report=False",
    ]
)
AFTERWARDS = """
from importlib.metadata import version
import tensorflow, tensorflow_datasets
assert version("numpy") == numpy.__version__ == "2.0.2"
assert version("jaxlib") == version("jax-cuda12-plugin") == version("jax-cuda12-pjrt")
assert tensorflow_datasets.features.ClassLabel(num_classes=100).num_classes == 100
"""


def read():
    return nbformat.read(ROOT / "notebooks/tour.ipynb", as_version=4)


def as_texts(settings):
    return {key: str(value) for key, value in settings.items()}


def replace(notebook, old, new):
    [cell] = [cell for cell in notebook.cells if old in cell.source]
    cell.source = cell.source.replace(old, new)


def run(notebook, photos, folder, **options):
    changes = as_texts(tiny.SETTINGS)
    changes["evaluation.methods"] = "linear"
    changes |= {"data.name": "folder", "data.path": str(photos), "scenario.class_order": "natural"}
    shrink = f"""
    from cssl_jax.config import keys, schema
    known = schema.flatten(config.to_dict())
    changes = {changes!r} | ({as_texts(tiny.VIT)!r} if "glad" in name else {{}})
    keys.override(config, {{k: v for k, v in changes.items() if k in known}})
    config.evaluation.report = "glad" in name  # The one that is shown.
    return config\n"""
    replace(notebook, "\n    return config\n", shrink)
    replace(notebook, "--config.data.image_size=56", TINY_ENCODER)
    nbclient.execute(notebook, cwd=str(folder), timeout=900, **options)

    printed = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert all(words in printed for words in ("moco, augneg", "image/png", "(2, 6)"))
    assert len((folder / "labels.csv").read_text().splitlines()) == 1001
    assert (folder / "classifier.onnx").exists() and Run.open(folder / "runs/glad").is_finished()
    assert Run.open(folder / "runs/augneg-moco-cifar100").is_finished()
    return printed


def add_stand_ins(environment):
    [packages] = environment.glob("lib/python*/site-packages")
    for line in (ROOT / "tests/colab/stand-ins.txt").read_text().splitlines()[1:]:
        name, version = line.split("==")
        (folder := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")


def as_in_colab(environment, folder):
    """From the first cell, with a zip of the code uploaded beside the notebook."""
    add_stand_ins(environment)
    (content := folder / "content").mkdir()
    pack = ["git", "archive", "--prefix=cssl-jax-main/", "-o", content / "cssl-jax-main.zip"]
    subprocess.run([*pack, "HEAD"], cwd=ROOT, check=True)
    kernel = ["-m", "ipykernel", "install", "--prefix", folder, "--name", "colab"]
    subprocess.run([environment / "bin/python", *kernel], check=True)
    os.environ |= {"JUPYTER_PATH": str(folder / "share/jupyter"), "JAX_PLATFORMS": "cpu"}
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(ROOT / ".jax_cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    notebook, cell = read(), nbformat.v4.new_code_cell
    # A third run would use no other package, and tests/test_notebook.py makes it.
    replace(notebook, '"cassle", ', "")
    notebook.cells = [cell(PRELOADED), *notebook.cells, cell(AFTERWARDS)]
    printed = run(notebook, tiny.write_folders(folder / "photos"), content, kernel_name="colab")
    assert "restart" not in printed
    print("The notebook ran from its first cell among Colab's packages.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        as_in_colab(Path(sys.argv[1]), Path(name))
