"""Adapts public encoders to four domains with the default settings, and prints the tables.

    python benchmarks/adapting.py DATA [--out=runs/adapting] [--only=whiten,stream,...]

DATA has the folders bloodcells, signs, eurosat and everyday, each with train/ and test/. What is
finished is not done again, and what was stopped resumes. docs/results.md has the tables.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cssl_jax.data.shuffling import sample
from cssl_jax.features import linear, neighbours
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.pca import PCA
from cssl_jax.features.store import CROP, FeatureStore
from cssl_jax.features.transform import Transform
from cssl_jax.features.whitening import ViewWhitening, Whitening
from cssl_jax.runs import resume
from cssl_jax.runs.run import Run

DOMAINS = ("bloodcells", "signs", "eurosat", "everyday")
PROBES = ("knn", "five_shot", "linear")
AT_112 = {"data.image_size": 112}
RESNET = {"encoder.init_from": "timm/resnet18.a1_in1k", "data.image_size": 64, "data.fit": "crop"}
Features = Callable[[np.ndarray], np.ndarray]  # From a backbone's joined features.


class Domain:
    """A run's images and their stored features, to score other maps by the run's own probes."""

    def __init__(self, path: Path) -> None:
        self.run = run = Run.open(path)
        self.dataset, [self.task] = resume.load_data(run.plan, None)
        self.store = FeatureStore(self.dataset, run.plan.data, run.plan.evaluation.batch_size)
        self.pretrained, parts = run.encoder(None), [self.task.labelled, self.task.test]
        [self.train], [self.test] = self.store.joined(self.pretrained, parts, [CROP])

    def fitted(self, transform: Transform, count: int | None = None) -> Features:
        images, plan = self.task.train, self.run.plan
        views = transform.views_for(plan.augment, plan.seed)
        deliveries = [sample(images, count or len(images))]
        return transform.fit(None, self.pretrained, self.store, deliveries, views)[0].transform

    def standardised(self, joined: np.ndarray) -> np.ndarray:
        return (joined - self.train.mean(axis=0)) / (self.train.std(axis=0) + 1e-3)

    def first(self, count: int) -> Features:
        encoder = self.run.encoder(0)
        return lambda joined: encoder.transform(joined)[:, :count]

    def scores(self, features: Features) -> str:
        train, test, labels = features(self.train), features(self.test), self.dataset.labels
        given = train, labels[self.task.labelled], test
        found = (
            neighbours.knn(*given, *self.run.plan.evaluation.knn),
            neighbours.five_shot(*given),
            linear.classify(*given, True, self.dataset.units[self.task.labelled]),
        )
        return triple(100 * np.mean(each[..., 0] == labels[self.task.test]) for each in found)


def whiten(data: Path, out: Path) -> None:
    runs = [train("adapt", data / name, out / f"whiten-{name}", AT_112) for name in DOMAINS]
    domains = [*map(Domain, runs)]
    heading(*DOMAINS)
    row("Pretrained", *(stored(run, pretrained=True) for run in runs))
    row("`adapt`", *map(stored, runs))
    for count in 384, 128:
        row(f"Its first {count} features", *(each.scores(each.first(count)) for each in domains))
    row("PCA whitening", *(each.scores(each.fitted(PCA())) for each in domains))
    row("The same blocks, standardised", *(each.scores(each.standardised) for each in domains))
    row("The last block alone", *(each.scores(each.fitted(ViewWhitening())) for each in domains))
    for count in 20, 50, 200:
        row(f"From {count} images", *(d.scores(d.fitted(Whitening(), count)) for d in domains))


def default(data: Path, out: Path) -> None:
    runs = [train("adapt", data / name, out / f"default-{name}", {}) for name in DOMAINS]
    heading(*DOMAINS)
    row("Pretrained", *(stored(run, pretrained=True) for run in runs))
    row("`adapt`", *map(stored, runs))


def larger(data: Path, out: Path) -> None:
    keys = {"data.image_size": 224, "train.epochs": 0, "evaluation.report": False}
    runs = [train("adapt", data / name, out / f"at224-{name}", keys) for name in DOMAINS]
    heading(*DOMAINS)
    row("Pretrained, at 224 px", *(stored(run, pretrained=True) for run in runs))


def resnet(data: Path, out: Path) -> None:
    runs = [train("adapt", data / name, out / f"resnet-{name}", RESNET) for name in DOMAINS]
    heading(*DOMAINS)
    row("Pretrained", *(stored(run, pretrained=True) for run in runs))
    row("The last block alone", *(d.scores(d.fitted(ViewWhitening())) for d in map(Domain, runs)))
    row("`adapt`", *map(stored, runs))


def stream(data: Path, out: Path) -> None:
    runs = []
    for name, order in ("forwards", DOMAINS), ("backwards", DOMAINS[::-1]):
        for i, domain in enumerate(order):
            (inbox := out / f"inbox-{name}").mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (inbox / f"{i}-{domain}").symlink_to((data / domain).resolve())
        keys: dict[str, Any] = {"evaluation.methods": "", "evaluation.report": False}
        runs.append(Run.open(train("adapt_stream", inbox, out / f"stream-{name}", AT_112 | keys)))
    domains = [Domain(out / f"whiten-{name}") for name in DOMAINS]
    first, second = (run.encoder(len(DOMAINS) - 1) for run in runs)
    heading(*DOMAINS)
    row("After a stream of all four", *(each.scores(first.transform) for each in domains))
    ours, other = (each.transform(domains[-1].test) for each in (first, second))
    print(f"\nIn the other order, features of std {ours.std():.2f} differ by at most", end=" ")
    print(f"{abs(ours - other).max():.1e}.")
    for run in runs:
        print(*(verdict["words"] for verdict in run.history.verdicts.values()), sep="\n")


def simclr(data: Path, out: Path, seeds: int) -> None:
    heading("Pretrained", "`adapt:simclr`", "`everyday`, k-NN")
    for domain in DOMAINS[:2]:
        for seed in range(seeds):
            path = out / f"simclr-{domain}-{seed}"
            run = train("adapt:simclr", data / domain, path, RESNET | {"seed": seed})
            own = stored(run, pretrained=True), stored(run)
            row(f"`{domain}`, seed {seed}", *own, elsewhere(run, data))


def dinov2(data: Path, out: Path) -> None:
    run = train("adapt:simclr", data / "signs", out / "dinov2-signs", AT_112)
    heading("Pretrained", "`adapt:simclr`")
    row("`signs`", stored(run, pretrained=True), stored(run))


def bfloat16(data: Path, out: Path) -> None:
    """The stored map at 112 px, on test images whose features are computed in bfloat16."""
    heading(*DOMAINS)
    cells, errors = [], []
    for domain in (Domain(out / f"whiten-{name}") for name in DOMAINS):
        exact, encoder = domain.test, domain.run.encoder(0)
        reduced = dataclasses.replace(encoder, model=encoder.model.replace(in_bfloat16=True))
        domain.test = computed(reduced, domain)
        pairs = (neighbours.l2_normalize(encoder.transform(each)) for each in (exact, domain.test))
        errors.append(f"{np.sum(np.multiply(*pairs), axis=1).min():.4f}")
        cells.append(domain.scores(encoder.transform))
    row("bfloat16", *cells)
    row("Lowest cosine to float32", *errors)


def computed(encoder: Encoder, domain: Domain) -> np.ndarray:
    return np.concatenate([*domain.store.compute(encoder, domain.task.test, CROP)])


def train(config: str, data: Path, run: Path, keys: dict[str, Any]) -> Path:
    """It keeps its time, which features from an earlier run shorten."""
    flags = [f"--config.{key}={value}" for key, value in {"data.path": data, **keys}.items()]
    if not (run / "seconds.txt").exists():
        start = time.monotonic()
        command("train", f"--config={config}", f"--workdir={run}", *flags)
        (run / "seconds.txt").write_text(f"{time.monotonic() - start:.0f}")
    return run


def command(*arguments: object) -> None:
    main = [sys.executable, "-m", "cssl_jax.main", *map(str, arguments)]
    subprocess.run(main, check=True, stdout=sys.stderr)


def stored(run: Path, pretrained: bool = False, names: Sequence[str] = PROBES) -> str:
    entries = map(json.loads((run / "results.json").read_text())["evaluations"].get, names)
    return triple(each["untrained"][0] if pretrained else each["final"] for each in entries)


def elsewhere(run: Path, data: Path) -> str:
    flags = "--config.evaluation.methods=knn", f"--config.evaluation.transfer.path={data}/everyday"
    command("evaluate", run, *flags)
    return " → ".join(stored(run, each, ["knn:transfer=everyday"]) for each in (True, False))


def triple(scores: Iterable[Any]) -> str:
    return " / ".join(f"{each:.1f}" for each in scores)


def heading(*names: str) -> None:
    print()
    row("", *(f"`{name}`" if name in DOMAINS else name for name in names))
    print("|---" * (1 + len(names)) + "|")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    every = default, larger, whiten, resnet, stream, simclr, dinov2, bfloat16
    studies: dict[str, Any] = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/adapting"))
    about = "stream and bfloat16 need whiten before them"
    parser.add_argument("--only", default=",".join(studies), help=about)
    parser.add_argument("--seeds", type=int, default=1, help="of simclr")
    arguments = parser.parse_args()
    studies["simclr"] = functools.partial(simclr, seeds=arguments.seeds)
    if missing := [name for name in DOMAINS if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} has no folder {missing[0]}.")
    if unknown := set(chosen := arguments.only.split(",")) - studies.keys():
        parser.error(f"There is no study {min(unknown)!r}. Choose from {', '.join(studies)}.")
    for name in chosen:
        studies[name](arguments.data, arguments.out)


if __name__ == "__main__":
    main()
