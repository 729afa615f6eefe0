"""A config's values, checked against the types of the fields that they fill."""

import csv
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from cssl_jax.errors import UserError, nearest
from cssl_jax.fields import Range

_KINDS = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def field_types(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def is_known(hint: Any) -> bool:
    """Whether `check` and `parse` can take this type."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is tuple:
        return all(each is ... or is_known(each) for each in args)
    if origin is Annotated:
        return isinstance(args[1], Range)
    return all(type(each) is str for each in args) if origin is Literal else hint in _KINDS


def refuse_unknown(values: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> None:
    for name in values:
        if name not in known:
            hint = f" Did you mean {prefix}{nearest(name, known)}?" if known else ""
            raise UserError(f"There is no config key {prefix}{name}.{hint}")


def check(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type `hint`, or an error that names `key` and what it may be."""
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        _require(isinstance(value, Mapping), key, value, "a section of keys")
        refuse_unknown(value, types := field_types(hint), f"{key}.")
        return hint(**{name: check(types[name], v, f"{key}.{name}") for name, v in value.items()})
    if origin is Annotated:
        value = check(args[0], value, key)
        _require(args[1].holds(value), key, value, args[1].words)
        return value
    if origin is Literal:
        _require(
            value in args, key, value, "one of " + ", ".join(str(each) or "empty" for each in args)
        )
        return value
    if origin is tuple:
        if key.endswith(".path") and isinstance(value, str | os.PathLike):
            value = [value] if value else []
        _require(isinstance(value, tuple | list), key, value, "a list of values")
        hints = args[:1] * len(value) if args[-1] is ... else args
        _require(len(value) == len(hints), key, value, f"a list of {len(hints)} values")
        return tuple(check(h, v, f"A value of {key}") for h, v in zip(hints, value, strict=True))
    _require(_is_a(hint, value), key, value, _KINDS[hint])
    return hint(value)


def parse(hint: Any, text: str) -> Any:
    """A flag's text as the type `hint`. Text that does not fit is left for `check` to refuse."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return parse(args[0], text)
    if origin is tuple:
        return tuple(parse(args[0], item) for item in _split_list(text))
    if hint is bool:
        return _TRUTH.get(text.lower(), text)
    if hint in (int, float):
        try:
            return hint(text)
        except ValueError:
            return text
    return text


def _split_list(text: str) -> list[str]:
    """The items of `a,b`, `(a, b)` or `['a', 'b']`. Quotes keep a comma inside an item."""
    text = text.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    quote = '"' if '"' in text else "'"
    items = next(csv.reader([text.replace("\n", " ")], quotechar=quote, skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _is_a(hint: type, value: Any) -> bool:
    if isinstance(value, bool):
        return hint is bool
    if hint is float:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    if hint is int:
        return isinstance(value, numbers.Integral)
    return hint is str and isinstance(value, str | os.PathLike)


def _require(holds: bool, key: str, value: Any, words: str) -> None:
    if not holds:
        raise UserError(f"{key} is {value!r}, but must be {words}.")
