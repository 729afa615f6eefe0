import base64
import csv
import io
import json
import re
import shutil
import subprocess
import sys
import warnings
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import tiny
from PIL import Image
from scored_runs import FORGETS, LINEAR, TUNED, make, shifted

from cssl_jax import main
from cssl_jax.cli.report import report
from cssl_jax.errors import UserError
from cssl_jax.report import figures, measures, tables
from cssl_jax.report.groups import Snapshot
from cssl_jax.runs.run import Run

NAMES = ["<script>alert(1)</script>", "=1+1 $\\frac$ 5% a_b & {c}", "_猫 \udcff\n"]


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(content.decode())
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """Reports without drawing, and gives {(table, group, measure): (mean, deviation, n)}."""
    dot = io.BytesIO()
    Image.new("L", (1, 1)).save(dot, "png")
    monkeypatch.setattr(figures, "render", lambda *_: dot.getvalue() + b"cssl-jax report")

    def write(*runs):
        write.printed = report(runs, tmp_path / "out.html")
        write.page = Page((tmp_path / "out.html").read_bytes())
        write.lines = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
        return {
            (line["table"], line["group"], line["measure"]): tuple(
                float(line[key]) if line[key] else None for key in ("mean", "deviation", "n")
            )
            for line in write.lines
            if not line["task"]
        }

    return write


def counts(found):
    return {group: n for (_, group, measure), (*_, n) in found.items() if measure == "final"}


def test_seeds_are_averaged_with_the_sample_deviation(tmp_path, numbers):
    runs = [
        make(tmp_path / f"s{seed}", shifted(FORGETS, by), changes={"seed": seed})
        for seed, by in enumerate([0, 3, 6])
    ]
    found = numbers(*runs, make(tmp_path / "tuned", TUNED, "moco,finetune"))
    assert {
        key[2]: value for key, value in found.items() if key[:2] == ("linear", "moco, augneg")
    } == {
        "before": (23, 3, 3),
        "final": (63, 3, 3),
        "forgetting": (25, 0, 3),  # From 70 to 40, and from 80 to 60.
        "forward transfer": (15, 0, 3),  # From 20 to 30, and from 30 to 50.
        "backward transfer": (-20, 0, 3),
        "stability": (25, 0, 3),
        # Only seed 0 has a baseline: the mean of (30 - 70 + 40 - 90) / 2 and 50 - 90.
        "plasticity": (-42.5, None, 1),
    }
    assert re.search(r"moco, augneg +3 +23.0 ± 3.0 +63.0 ± 3.0 ", numbers.printed)
    assert re.search(r"moco, augneg +3 +-20.0 ± 0.0 .* -42.5 \(n=1\)", numbers.printed)
    assert re.search(r"moco, finetune +1 +20.0 +46.7 ", numbers.printed)
    assert found["linear by task", "moco, finetune", "class2"] == (90, None, 1)
    assert found["linear by task", "start", "mean"] == (23, 3, 3)
    assert "73.0 ± 3.0" in numbers.page.texts  # Task 0 after task 1.
    by_task = [(n["task_name"], n["mean"]) for n in numbers.lines if n["task"]][:3]
    assert by_task == [("class0", "43.0"), ("class1", "63.0"), ("class2", "83.0")]


def test_the_latex_is_a_papers_table(tmp_path, numbers):
    data = {"data.name": "cifar100", "encoder.depths": "2,2,2,2", "encoder.width": 64}
    numbers(
        *(
            make(
                tmp_path / f"{name}{seed}", shifted(rows, 2 * seed), methods, data | {"seed": seed}
            )
            for name, rows, methods in [
                ("a", FORGETS, "moco,cassle"),
                ("b", TUNED, "moco,finetune"),
            ]
            for seed in (0, 1)
        )
    )
    first, *others = (tmp_path / "out.tex").read_text().split(r"\begin{table}")[1:]
    lines = first.replace(r" $\pm$ ", " ± ").splitlines()
    assert lines[2:4] == [
        r"\caption{Linear-probe accuracy (\%) on the test images of CIFAR-100 (3 tasks). The "
        "encoder is ResNet-18 at 8 px, and the objective is MoCo. Each task trains for 2 epochs. "
        "Mean ± standard deviation over 2 seeds. The best is in bold.}",
        r"\label{tab:linear}\smallskip",
    ]
    assert lines[6].startswith(r"Method & Before & Accuracy\,$\uparrow$ & Forgetting\,$\downarrow$")
    assert lines[8:10] == [
        r"CaSSLe & 21.0 ± 1.4 & \textbf{61.0} ± 1.4 & \textbf{25.0} ± 0.0 & \textbf{15.0} ± 0.0 \\",
        r"Fine-tuning & 21.0 ± 1.4 & 47.7 ± 1.4 & 35.0 ± 0.0 & $-$5.0 ± 0.0 \\",
    ]
    labels = re.findall(r"\\label\{(.*?)\}", "".join([first, *others]))
    assert len(set(labels)) == 1 + len(others)
    for label, table in zip(labels, [first, *others], strict=True):
        alone = (tmp_path / f"out-tables/{label.replace(':', '-')}.tex").read_text()
        assert [each.strip() for each in alone.split(r"\begin{table}")[1:]] == [table.strip()]


def test_both_forms_of_osiris_have_their_names(tmp_path, numbers):
    forms = [{"strategy.past": past} for past in ("replay", "distill")]
    runs = [make(tmp_path / str(i), TUNED, "simclr,osiris", form) for i, form in enumerate(forms)]
    numbers(*runs, make(tmp_path / "moco"))
    names = re.findall(r"^(.* \+ .*?) &", (tmp_path / "out.tex").read_text(), re.MULTILINE)
    assert names[:3] == ["SimCLR + Osiris-R", "SimCLR + Osiris-D", "MoCo + AugNeg"]


def test_a_short_runs_learning_rate_is_drawn_at_every_step(tmp_path):
    run = Snapshot(Run.open(make(tmp_path / "run", [[1, 2]] * 3)))
    logged = dict.fromkeys([1, 4, 5, 8], 0.0)  # Each task's first and last step.
    curves = {"loss": logged, "learning_rate": logged}
    steps, rates = figures.losses(run, curves).axes[1].lines[0].get_data()
    peak = run.plan.optimizer.peak_rate(8)
    task = [*np.linspace(0.003, peak, 3), 0.5 * peak, np.nan]
    np.testing.assert_allclose(rates, task * 2, rtol=1e-5)
    assert steps[:4].tolist() == [1, 2, 3, 4]


def test_plasticity_takes_the_most_similar_baseline_or_else_the_stored_value(tmp_path, numbers):
    run = make(tmp_path / "run", entry={"plasticity": {"/elsewhere": 1.5}})
    unfit = [
        make(tmp_path / "byol", TUNED, "byol,finetune"),
        make(tmp_path / "seed", TUNED, "moco,finetune", {"seed": 1}),
        make(tmp_path / "data", TUNED, "moco,finetune", fingerprint="b"),
        make(tmp_path / "unfinished", TUNED[:3], "moco,finetune"),
    ]
    assert numbers(run, *unfit)["linear", "moco, augneg", "plasticity"][0] == 1.5
    far = make(tmp_path / "far", shifted(TUNED, 5), "moco,finetune", {"encoder.width": 12})
    near = make(tmp_path / "near", TUNED, "moco,finetune")
    found = numbers(run, far, near)
    assert found["linear", "moco, augneg (encoder.width=6)", "plasticity"][0] == -42.5
    assert "Plasticity is against near." in numbers.page.texts


def test_a_users_own_strategy_is_no_baseline_whatever_its_name(tmp_path, numbers):
    own = make(tmp_path / "own", TUNED, "moco,finetune")
    stored = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(
        json.dumps(stored | {"own_methods": {"strategy": "finetune()"}})
    )
    assert "plasticity" not in {key[2] for key in numbers(make(tmp_path / "run"), own)}


def test_a_column_and_its_value_reach_every_format(tmp_path, numbers, monkeypatch):
    monkeypatch.setitem(measures.COLUMNS, "best", tables.Column("the highest.", digits=2))
    monkeypatch.setattr(measures.Scores, "accuracy", lambda self: {"best": max(self.rows[-1])})
    assert numbers(make(tmp_path / "run"))["linear", "moco, augneg", "best"] == (80, None, 1)
    assert {"80.00", ": the highest."} <= set(numbers.page.texts)
    assert "80.00" in numbers.printed and "& 80.00" in (tmp_path / "out.tex").read_text()


def test_other_keys_other_data_and_repeated_seeds_make_other_groups(tmp_path, numbers):
    found = numbers(
        make(tmp_path / "a"),
        make(
            tmp_path / "moved", changes={"seed": 1, "data.path": tmp_path / "b", "data.workers": 1}
        ),
        make(tmp_path / "longer", changes={"seed": 2, "train.epochs": 9}),
        make(tmp_path / "edited", changes={"seed": 3}, fingerprint="b"),
        make(tmp_path / "again"),
    )
    assert counts(found) == {
        "moco, augneg (train.epochs=2) [a]": 2,
        "moco, augneg (train.epochs=9)": 1,
        "moco, augneg (train.epochs=2) [edited]": 1,
        "moco, augneg (train.epochs=2) [again]": 1,
    }


def test_seeds_that_cut_the_tasks_differently_are_one_group(tmp_path, numbers):
    def seeded(seed, folder):
        changes = {"seed": seed, "scenario.class_order": "seeded", "data.path": folder}
        names = list(np.roll(["a", "b", "c"], seed))
        return make(tmp_path / str(seed), changes=changes, names=names, fingerprint=str(seed))

    found = numbers(seeded(0, "/cats"), seeded(1, "/cats"), seeded(2, "/dogs"))
    assert counts(found) == {
        "moco, augneg (data.path=cats)": 2,
        "moco, augneg (data.path=dogs)": 1,
    }
    assert "0: (differs by seed)" in numbers.page.texts


def test_only_what_a_finished_run_ended_with_is_averaged(tmp_path, numbers):
    stopped = make(tmp_path / "stopped", FORGETS[:3], changes={"seed": 1})
    unscored = make(tmp_path / "unscored", FORGETS[:3], changes={"seed": 2}, trained=3)
    found = numbers(make(tmp_path / "done"), stopped, unscored)
    assert found["linear", "moco, augneg", "final"] == (60, None, 1)
    assert "stopped is unfinished" in numbers.printed
    assert "unscored is left out of the means of linear" in numbers.printed
    assert numbers(stopped) == {}
    assert {"Accuracy so far: linear", "70.0"} <= set(numbers.page.texts)


def test_one_name_with_other_settings_is_another_evaluation(tmp_path, numbers):
    other = make(tmp_path / "b", TUNED, changes={"seed": 1}, settings=LINEAR | {"split": "val"})
    found = numbers(make(tmp_path / "a"), other)
    assert found["linear (split=test)", "moco, augneg", "final"] == (60, None, 1)
    assert found["linear (split=val)", "moco, augneg", "final"] == (46.6667, None, 1)


KINDS = {
    "joint": ({"rows": [[1, 2, 3], [10, 20, 60]], "methods": "moco,joint"}, 30),
    "held out": ({"rows": FORGETS[:3], "changes": {"scenario.held_out": 1}}, 75),
    "no training": ({"rows": FORGETS[:1], "changes": {"train.epochs": 0}}, 20),
    "null scores": ({"rows": [[None] * 3] * 3 + [[None, 50, 70]]}, 60),
    "one task": ({"rows": [[5], [15]]}, 15),
    "transfer": ({"rows": [[5], [6], [8]], "names": "ab", "transfer": [{"name": "$x^"}]}, 8),
    "50 tasks": ({"rows": np.add.outer(range(51), np.zeros(50)).tolist()}, 50),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_final_accuracy_of_each_kind_of_run(kind, tmp_path, numbers):
    options, final = KINDS[kind]
    found = numbers(make(tmp_path / "run", **options))
    assert [value for key, value in found.items() if key[2] == "final"] == [(final, None, 1)]
    assert "Augmented views and nearest neighbours are left out: data.path" in numbers.page.text


@pytest.mark.slow
def test_each_kind_of_run_is_drawn(tmp_path):
    runs = [make(tmp_path / kind, **options) for kind, (options, _) in KINDS.items()]
    heads = [[1.0, 2.0], [1.0, 2.0, 3.0]]  # As in a Swin.
    table = {"untrained": [heads, None, heads], "trained": [[None] * 3] * 2 + [[heads] * 3]}
    also = {"also": {"distance": table, "entropy": table}}
    runs.append(make(tmp_path / "swin", [[None] * 3] * 4, settings={"method": "a"}, entry=also))
    with warnings.catch_warnings(action="error", category=UserWarning):
        report(runs, tmp_path / "out.html")
    files = list((tmp_path / "out-figures").iterdir())
    # A matrix for each kind, curves for the five with two rows, a comparison, and the attention.
    assert len(files) == 7 + 5 + 1 + 1
    assert all(Image.open(file).width <= 6.5 * 200 for file in files)


def test_a_run_without_labels_shows_its_features(tmp_path, numbers):
    trained = [None, {"loss": 2.5, "spread": 0.125, "effective_rank": None}]
    features = {"untrained": {"spread": 0.875, "effective_rank": 7.0}, "trained": trained}
    found = numbers(make(tmp_path / "run", [[None] * 2] * 3, features=features))
    assert {key[2]: value[0] for key, value in found.items()} == {"loss": 2.5, "spread": 0.125}
    assert "There are no accuracies" in numbers.printed
    assert {"0.875", "7.0"} <= set(numbers.page.texts)


def test_a_run_that_logged_no_loss_has_no_column_and_no_figure_of_it(tmp_path, numbers):
    features = {"untrained": {"spread": 0.5}, "trained": [{"loss": None, "spread": 0.75}]}
    run = make(tmp_path / "run", [[5], [15]], features=features)
    (run / "metrics.jsonl").write_text(json.dumps({"step": 1, "accuracy/linear": 15}))
    assert numbers(run)["features", "moco, augneg", "spread"] == (0.75, None, 1)
    assert not {"loss", "Losses"} & set(numbers.page.texts)


def test_names_stay_text(tmp_path):
    run = make(tmp_path / "<i>\udcfe", names=NAMES)
    rows = [{"step": i, "loss": i, "loss/_$^$": 1, "loss/b": 2} for i in range(1, 13)]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # Nor do the caller's own settings reach the figures.
    own = {"text.usetex": True, "pdf.fonttype": 3}
    with matplotlib.rc_context(own), warnings.catch_warnings(action="error", category=UserWarning):
        report([run], tmp_path / "out.html", "pdf").encode()
        assert {key: matplotlib.rcParams[key] for key in own} == own

    page, spelt = Page((tmp_path / "out.html").read_bytes()), "_猫 \\xff\\n"
    assert not page.tags & {"script", "i"}
    assert {f"0: {NAMES[0]}", f"1: {NAMES[1]}", f"2: {spelt}"} <= set(page.texts)
    assert "<i>\\xfe: moco, augneg" in page.texts
    lines = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [n["task_name"] for n in lines if n["task"]] == [NAMES[0], f"'{NAMES[1]}", spelt]
    assert r"1: =1+1 \$\textbackslash{}frac\$ 5\% a\_b \& \{c\} & 60.0 \\" in (
        (tmp_path / "out.tex").read_text()
    )
    files = {file.name: file.read_bytes() for file in (tmp_path / "out-figures").iterdir()}
    assert files.keys() == {"matrix-linear.pdf", "curves-linear.pdf", "losses.pdf"}
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in files.values())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(tmp_path, numbers):
    numbers(make(tmp_path / "run", names=[NAMES[0], NAMES[1] * 2, '[1] * ~ ^ # " é \udcff']))
    source = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{out}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(source)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, stdout=-1, input=b""
    )
    assert done.returncode == 0, done.stdout


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    run = make(tmp_path / "run", changes={"data.path": tmp_path / "photos"})
    (tmp_path / "link").symlink_to(run)
    before, out = tiny.contents(tmp_path), tmp_path / "out.html"
    for arguments, message in [
        (([run], tmp_path / "out.pdf"), "ends in .html"),
        (([run, tmp_path / "link"], out), "the same run"),
        (([run, tmp_path], out), "is not a run"),
        (([run], run / "config.json/out.html"), "a run's own files"),
        (([run], tmp_path / "photos/out.html"), "outside the data"),
    ]:
        with pytest.raises(UserError, match=message):
            report(*arguments)
    for arguments in [run, "--figures=svg"], []:
        with pytest.raises(SystemExit, match="2"):
            main.main(["report", f"--out={out}", *map(str, arguments)])
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["out.html", "out.csv", "out.tex", "out-figures/matrix-linear.png"]
)
def test_only_a_reports_own_files_are_replaced(name, tmp_path, numbers):
    numbers(make(tmp_path / "first"))
    assert (
        numbers(make(tmp_path / "second", TUNED))["linear", "moco, augneg", "final"][0] == 46.6667
    )
    (tmp_path / name).write_text("path,label\n")
    before = tiny.contents(tmp_path)
    with pytest.raises(UserError, match=f"{name}.*not replaced"):
        numbers(tmp_path / "first")
    assert tiny.contents(tmp_path) == before


def test_a_real_runs_page_is_self_contained(finished, command, tmp_path):
    before = tiny.contents(finished)
    command("report", finished, f"--out={tmp_path / 'out.html'}")
    page = Page((tmp_path / "out.html").read_bytes())
    assert tiny.contents(finished) == before
    assert {"Losses", "Augmented views", "Nearest neighbours"} <= set(page.texts)
    for entry in tiny.results(finished)["evaluations"].values():
        assert f"{entry['final']:.1f}" in page.texts
    images = [Image.open(io.BytesIO(base64.b64decode(a.partition(",")[2]))) for a in page.links]
    assert sum(image.size == (8, 8) for image in images) == 2 * 6 * 9


@pytest.mark.slow
def test_pyplot_is_never_imported(tmp_path):
    script = (
        "import pathlib, sys; from cssl_jax.cli.report import report;"
        "report([sys.argv[1]], pathlib.Path(sys.argv[1], 'out.html'));"
        "print('matplotlib.pyplot' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, make(tmp_path / "run")])
    assert output.split() == [b"False"]
