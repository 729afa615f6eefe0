"""Writes the tables of keys in reference.md from the config's dataclasses.

    python docs/write_keys.py

A key's meaning is the comment beside its field, or else the one above it. Where several methods
have a key, one comment serves them all.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import cssl_jax
from cssl_jax.config import names, schema
from cssl_jax.errors import UserError

PAGE, START = Path(__file__).with_name("reference.md"), "### Common keys\n"
COMMON = (
    "data.path data.image_size encoder.init_from augment.preset guard.path scenario.num_tasks "
    "train.epochs train.steps train.batch_size optimizer.learning_rate evaluation.methods "
    "evaluation.split evaluation.transfer.path seed"
)
TYPES = {bool: "bool", int: "int", float: "float", str: "text"}


class Key(NamedTuple):
    name: str
    type: str
    default: str
    meaning: str


def keys_of(cls: type, prefix: str) -> Iterator[Key]:
    for name, hint in schema.field_types(cls).items():
        if dataclasses.is_dataclass(hint):
            yield from keys_of(hint, f"{prefix}{name}.")
        elif not schema.is_constant(hint):
            default = as_flag(getattr(cls, name))
            yield Key(prefix + name, type_name(hint), default, comment(cls, name))


def type_name(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return type_name(arguments[0])
    if origin is tuple:
        inner = type_name(arguments[0])
        return f"list of {inner}" if "," in inner else "list"
    if origin is Literal:
        return ", ".join(filter(None, arguments)) if len(arguments) < 8 else "text"
    return TYPES[hint]


def as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def comment(cls: type, name: str) -> str:
    for base in filter(dataclasses.is_dataclass, cls.__mro__):
        beside, above = rf"^    {name}: .*  # (?!type:)(.*)", rf"^    # (.*)\n    {name}: "
        if found := re.search(f"{beside}|{above}", inspect.getsource(base), re.MULTILINE):
            return found[1] or found[2]
    return ""


def section_keys() -> dict[str, Key]:
    found = [Key("seed", "int", "0", "Decides the weights, batches and views.")]
    for section, cls in schema.key_types("moco", "finetune").items():
        if section not in ("seed", *schema.METHODS):
            found += keys_of(cls, f"{section}.")
    return {key.name: key for key in found}


def method_rows() -> list[list[str]]:
    found: dict[str, dict[str, Key]] = collections.defaultdict(dict)
    for pair in itertools.product(names.OBJECTIVES | names.TRANSFORMS, names.STRATEGIES):
        with contextlib.suppress(UserError):
            for section, method, cls in zip(
                schema.METHODS, pair, names.classes(*pair), strict=True
            ):
                for key in keys_of(cls, f"{section}."):
                    found[key.name][method] = key
    rows = []
    for name in sorted(found, key=lambda name: name.startswith("strategy")):
        methods = collections.defaultdict(list)
        for method, key in found[name].items():
            methods[key.default].append(method)
        defaults = "; ".join(f"{value} ({', '.join(own)})" for value, own in methods.items())
        meaning = next((each.meaning for each in found[name].values() if each.meaning), "")
        rows.append([name, key.type, defaults, meaning])
    return rows


def table(rows: list[list[str]]) -> str:
    lines = [["Key", "Type", "Default", "Meaning"], ["---"] * 4]
    lines += [[f"`{name}`", *rest] for name, *rest in rows]
    return "".join(f"|{'|'.join(cells)}|\n" for cells in lines)


def tables() -> str:
    keys, adapt = section_keys(), schema.flatten(cssl_jax.load_config("adapt").to_dict())
    common = []
    for name, kind, default, meaning in map(keys.pop, COMMON.split()):
        if as_flag(adapt[name]) != default:
            default = f"{default} (`adapt`: {as_flag(adapt[name])})".strip()
        common.append([name, kind, default, meaning])
    parts = [START, table(common), "### Other keys\n", table([[*key] for key in keys.values()])]
    return "\n".join([*parts, "### Keys of the methods\n", table(method_rows())])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0] + tables())
