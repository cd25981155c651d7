"""Typed, checked settings. Each is declared once and serves the command line, TOML files and Python."""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, dataclass_transform, get_args, get_origin, get_type_hints

from flcore.errors import UsageError
from flcore.names import fold, unknown_name

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_EXPECTED = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text"}


def option(
    default: Any,
    help: str,
    *,
    short: str | None = None,
    choices: Sequence[Any] = (),
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    search: Sequence[Any] = (),
) -> Any:
    """Declare a field of an `Options` class; its name is its long flag.

    `search` lists the values that a sweep tries when it tunes the method, beside the default.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    metadata = {"help": help, "short": short, "choices": choices, "search": tuple(search)}
    return dataclasses.field(default=default, metadata=metadata | bounds)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Subclasses are frozen dataclasses whose fields are made with `option`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def fields(cls) -> dict[str, "dataclasses.Field[Any]"]:
        return getattr(cls, "__dataclass_fields__", {})

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        """Each field's type, less the `| None` that stands for unset."""
        hints = get_type_hints(cls)
        return {name: _without_none(hints[name]) for name in cls.fields()}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Convert and check the entries of `given` that this class declares."""
        fields, kinds = cls.fields(), cls.kinds()
        values = {name: value for name, value in given.items() if name in fields and value is not None}
        return cls(**{name: _checked(fields[name], kinds[name], value) for name, value in values.items()})

    @classmethod
    def search_space(cls) -> dict[str, tuple[Any, ...]]:
        return {
            name: tuple(dict.fromkeys((field.default, *field.metadata["search"])))
            for name, field in cls.fields().items()
            if field.metadata.get("search")
        }

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields()}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.as_dict() | changes)


def explained(field: "dataclasses.Field[Any]") -> str:
    """Its help, with its default. Where that is unset, the help says what it means."""
    is_unset = field.default in (None, ()) or field.default is False
    return f"{field.metadata['help']}{f' (default: {field.default})' * (not is_unset)}"


def truth(given: object) -> bool:
    return _TRUTH[str(given).casefold()]


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if type(None) in get_args(hint) else hint


def _checked(field: "dataclasses.Field[Any]", kind: Any, given: Any) -> Any:
    flag, rules = f"--{field.name}", field.metadata
    if get_origin(kind) is tuple:
        return tuple(map(str, given if isinstance(given, list | tuple) else [given]))
    try:
        value = _converted(kind, given)
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{flag} must be {_EXPECTED[kind]}, not {given!r}.") from None
    if choices := {fold(str(choice)): choice for choice in rules.get("choices", ())}:
        if fold(str(value)) not in choices:
            raise unknown_name(f"{flag} value", str(value), map(str, choices.values()))
        return choices[fold(str(value))]
    bounds = {name: rules[name] for name in _BOUNDS if rules.get(name) is not None}
    if not all(_BOUNDS[name](value, bound) for name, bound in bounds.items()):
        allowed = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
        raise UsageError(f"{flag} must be {allowed}, not {value}.")
    return value


def _converted(kind: type, given: Any) -> Any:
    if kind is bool:
        return truth(given)
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real | os.PathLike):
        raise TypeError
    if kind is str:
        return str(given)
    if kind is int and str(given).isdecimal():
        return int(str(given))  # Exact, however large: a seed must not pass through a float.
    number = float(str(given))
    if not math.isfinite(number) or kind(number) != number:
        raise ValueError
    return kind(number)
