import contextlib
import itertools
import re
from pathlib import Path

import pytest

from cssl_jax.config import names, recipes, schema
from cssl_jax.errors import UserError
from docs import write_keys

ROOT = Path(__file__).parents[1]


def test_the_documented_keys_are_the_real_ones():
    real = set()
    for pair in itertools.product(names.OBJECTIVES | names.TRANSFORMS, names.STRATEGIES):
        with contextlib.suppress(UserError):
            real |= schema.flatten(recipes.defaults(",".join(pair)).to_dict()).keys()
    page = (ROOT / "docs/reference.md").read_text()
    meanings = dict(re.findall(r"^\|`(.*?)`\|.*\|(.*)\|$", page, re.MULTILINE))
    assert meanings.keys() == real - {"objective.name", "strategy.name"} and all(meanings.values())
    assert page.endswith(write_keys.tables()), "Run python docs/write_keys.py."


def test_every_page_that_the_code_names_exists():
    folders = "cssl_jax", "configs", "launch", "benchmarks", "notebooks"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".sh", ".md", ".ipynb")]
    named = set(re.findall(r"docs/[\w-]+\.md", " ".join(texts)))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in slugs, f"{target}#{anchor}"
