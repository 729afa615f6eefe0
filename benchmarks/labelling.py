"""What `suggest` and `classify` reach from a few labels, and whether what they tell is true.

    python benchmarks/labelling.py RUN [RUN ...] [--plot=docs/labels.png]

Each RUN is a finished run of `adapt` on a folder with train/ and test/. A seed draws nine tenths of
the training images, which are the unlabelled ones, and whose true classes stand in for a person's
labels. Every figure is on the test images, in percent.
"""

import argparse
import collections
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cssl_jax.features import labelling, suggestions
from cssl_jax.features.neighbours import l2_normalize
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs import resume
from cssl_jax.runs.run import Run

SEEDS, SHOTS = (0, 1, 2), 5
Figures = Iterator[tuple[str, float]]


class Domain:
    def __init__(self, path: str) -> None:
        run = Run.open(Path(path))
        dataset, [task] = resume.load_data(run.plan, None)
        self.name, self.train, self.test = Path(run.plan.data.path).name, task.labelled, task.test
        self.y, self.classes = dataset.labels, len(dataset.classes)
        with FeatureStore(dataset, run.plan.data, run.plan.evaluation.batch_size) as store:
            encoders, every = (run.encoder(None), run.select(None).encoder), np.arange(len(self.y))
            self.pretrained, self.x = (store.features(each, every) for each in encoders)

    def draw(self, rng: np.random.Generator, images: np.ndarray, counts: object) -> np.ndarray:
        """So many of each class."""
        members = (rng.permutation(images[self.y[images] == c]) for c in range(self.classes))
        sizes = np.broadcast_to(np.asarray(counts, int), self.classes)
        return np.concatenate([own[:size] for own, size in zip(members, sizes, strict=True)])

    def pool(self, rng: np.random.Generator, smallest: float = 1) -> np.ndarray:
        shares = rng.permutation(np.geomspace(1, smallest, self.classes))
        return self.draw(rng, self.train, np.ceil(0.9 * shares * np.bincount(self.y[self.train])))

    def suggest(self, pool: np.ndarray, *counts: int) -> np.ndarray:
        chosen = pool[:0]
        for count in counts:
            chosen = np.r_[chosen, pool[suggestions.choose(self.x[pool], self.x[chosen], count)]]
        return chosen

    def fit(self, examples: np.ndarray, pool: np.ndarray) -> tuple:
        return labelling.fit(self.x[examples], self.y[examples], examples, self.x[pool])

    def score(self, found: np.ndarray) -> float:
        """The mean over the classes."""
        truth = self.y[self.test]
        return 100 * np.mean(np.bincount(truth, found == truth) / np.bincount(truth))

    def figures(self, examples: np.ndarray, pool: np.ndarray) -> Figures:
        (probe, validation), x = self.fit(examples, pool), self.x[self.test]
        probabilities, is_kept = probe.probabilities(x), probe.similarity(x) >= probe.threshold
        found, confidences = probe.classes[probabilities.argmax(axis=1)], probabilities.max(axis=1)
        members = self.y[examples] == probe.classes[:, None]
        means = l2_normalize(members @ l2_normalize(self.x[examples]))
        has_examples = np.isin(self.y[self.test], probe.classes)
        is_right = found == self.y[self.test]
        errors = np.bincount(np.int32(10 * confidences), confidences - is_right)
        yield "accuracy", self.score(found)
        yield "nearest means", self.score(probe.classes[(x @ means.T).argmax(axis=1)])
        yield "accuracy, an empty label as wrong", self.score(np.where(is_kept, found, -1))
        is_tested = np.isin(self.y[self.test], probe.classes[validation.groups > 0])
        yield "the same, of the tested classes", 100 * np.mean((is_right & is_kept)[is_tested])
        yield "printed estimate", 100 * validation.mean()[0]
        yield "known images kept", 100 * is_kept[has_examples].mean()
        yield "calibration error", 100 * abs(errors).sum() / len(x)

    def suggested(self, rng: np.random.Generator) -> Figures:
        return self.figures(self.suggest(pool := self.pool(rng), SHOTS * self.classes), pool)

    def in_two_rounds(self, rng: np.random.Generator) -> Figures:
        counts = 3 * self.classes, (SHOTS - 3) * self.classes
        return self.figures(self.suggest(pool := self.pool(rng), *counts), pool)

    def at_random(self, rng: np.random.Generator) -> Figures:
        return self.figures(self.draw(rng, pool := self.pool(rng), SHOTS), pool)

    def no_unlabelled(self, rng: np.random.Generator) -> Figures:
        return self.figures(self.draw(rng, pool := self.pool(rng), SHOTS), pool[:0])

    def many_of_one_class(self, rng: np.random.Generator) -> Figures:
        pool, counts = self.pool(rng), [100, *[SHOTS] * (self.classes - 1)]
        return self.figures(self.draw(rng, pool, counts), pool)

    def unequal_classes(self, rng: np.random.Generator) -> Figures:
        pool = self.pool(rng, 1 / 20)
        return self.figures(self.suggest(pool, min(SHOTS * self.classes, len(pool) // 2)), pool)

    def two_classes_left_out(self, rng: np.random.Generator) -> Figures:
        pool, strangers = self.pool(rng), rng.permutation(self.classes)[:2]
        known, x = pool[~np.isin(self.y[pool], strangers)], self.x[self.test]
        is_known = ~np.isin(self.y[self.test], strangers)
        for name, examples, unlabelled in [
            ("suggested", self.suggest(known, SHOTS * (self.classes - 2)), known),
            ("at random", self.draw(rng, known, SHOTS), pool),
        ]:
            probe = self.fit(examples, unlabelled)[0]
            is_kept = (similarity := probe.similarity(x)) >= probe.threshold
            yield f"{name}: AUROC", 100 * roc_auc_score(is_known, similarity)
            yield f"{name}: known images kept", 100 * is_kept[is_known].mean()
            yield f"{name}: strangers without a label", 100 * np.mean(~is_kept[~is_known])

    def curves(self, rng: np.random.Generator) -> Figures:
        """The baseline is given as many of each class, which a person could not know to pick."""
        pool = self.pool(rng)
        for shots in (n for n in (1, 2, 5, 10, 25, 50) if n * self.classes <= len(pool) * 0.6):
            count, drawn = shots * self.classes, self.draw(rng, pool, shots)
            baseline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            baseline.fit(self.pretrained[drawn], self.y[drawn])
            yield f"baseline {count}", self.score(baseline.predict(self.pretrained[self.test]))
            yield f"ours {count}", next(self.figures(self.suggest(pool, count), pool))[1]


def mean_of_seeds(study: Callable[..., Figures], domain: Domain) -> dict[str, float]:
    found = collections.defaultdict(list)
    for seed in SEEDS:
        for name, value in study(domain, np.random.default_rng(seed)):
            found[name].append(value)
    return {name: float(np.mean(values)) for name, values in found.items()}


def plot(domains: list[Domain], file: str) -> None:
    style = Path(labelling.__file__).parents[1] / "report/templates/figures.mplstyle"
    plt.style.use([style, {"font.family": "DejaVu Sans", "xtick.labelsize": 6.5}])
    figure, [row] = plt.subplots(1, len(domains), figsize=(2.1 * len(domains), 2.3), squeeze=False)
    lines = {"ours": "Adapted, with suggest and classify", "baseline": "Pretrained, logistic probe"}
    for axes, domain in zip(row, domains, strict=True):
        points = mean_of_seeds(Domain.curves, domain)
        print(domain.name, {name: round(value, 1) for name, value in points.items()})
        for (kind, label), colour in zip(lines.items(), ["C0", "0.5"], strict=True):
            own = {int(name.split()[1]): y for name, y in points.items() if name.startswith(kind)}
            axes.semilogx([*own], [*own.values()], "o-", color=colour, label=label)
        axes.set_xticks([*own], map(str, own))
        axes.set(title=f"{domain.name}, {domain.classes} classes", xlabel="Labels", ylim=(15, 100))
        axes.minorticks_off()
        axes.grid()
    row[0].set_ylabel("Test accuracy, %")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(file, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--plot", help="draw accuracy against labels, in place of the tables")
    flags = parser.parse_args()
    domains = [*map(Domain, flags.runs)]
    if flags.plot:
        return plot(domains, flags.plot)
    for study in (
        Domain.suggested,
        Domain.in_two_rounds,
        Domain.at_random,
        Domain.no_unlabelled,
        Domain.many_of_one_class,
        Domain.unequal_classes,
        Domain.two_classes_left_out,
    ):
        columns = [mean_of_seeds(study, domain) for domain in domains]
        print(f"\n| {study.__name__} | {' | '.join(domain.name for domain in domains)} |")
        for name in columns[0]:
            print(f"| {name} | {' | '.join(f'{own[name]:.1f}' for own in columns)} |", flush=True)


if __name__ == "__main__":
    main()
