"""Finds a config file by path or by name, and runs it."""

import inspect
import re
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from cssl_jax.config import sections
from cssl_jax.errors import UserError, blaming, nearest, printable


def load_config(config: str) -> ConfigDict:
    """The config that `--config` would load.

    Args:
        config: A shipped config's name or a `.py` file, and optionally `:objective,strategy`.

    Returns:
        Its keys, to change and pass to `run`. Setting a key that does not exist is an error.

    >>> config = load_config("cifar100:byol,cassle")
    >>> config.scenario.num_tasks = 10
    """
    file, methods = locate(config)
    with blaming(file):
        get_config = runpy.run_path(str(file)).get("get_config")
        if get_config is None:
            raise UserError(
                f"{printable(file)} needs a function get_config() that returns the config."
            )
        if methods and not inspect.signature(get_config).parameters:
            raise UserError(
                f"{printable(file)} fixes its methods. Remove `:{methods}`, or use another one."
            )
        loaded = get_config(methods) if methods else get_config()
    if not isinstance(loaded, ConfigDict) or not {"objective", "strategy"} <= {*loaded}:
        raise UserError(
            f"get_config() in {printable(file)} must return a config from cssl_jax.load_config."
        )
    return sections.hand_over(loaded)


def locate(config: str) -> tuple[Path, str]:
    """The file, and the text after the colon."""
    match = re.fullmatch(r"(.*\.py|[^:]*)(?::(.*))?", config, re.DOTALL)
    assert match
    name, methods = match[1], match[2] or ""
    if name.endswith(".py") and (file := Path(name).expanduser()).is_file():
        return file, methods
    known = shipped()
    if (short := name.removeprefix("configs/").removesuffix(".py")) in known:
        return known[short], methods
    raise UserError(
        f"There is no config {name!r}. Did you mean {nearest(Path(name).stem, known)}?\n"
        f"Give the path of a .py file, or one of {', '.join(known)}."
    )


def shipped() -> dict[str, Path]:
    """A wheel has the configs inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}
