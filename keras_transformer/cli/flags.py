"""The flags of a group of options, made from its dataclass so that each is declared once."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Optional

import docstring_parser
import tyro

from keras_transformer.errors import InputError
from keras_transformer.options.groups import given_options, names_of

Switch = tyro.conf.DisallowNone[bool | None]  # --name and --no-name, or neither
UNPREFIXED = tyro.conf.arg(name="")
Model = Annotated[
    Path,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="MODEL", help="A model folder, or an export of one."),
]


def flags_of(*groups: Any) -> Any:
    """A dataclass with the groups' fields. Each is None by default, which follows the model.

    A field's help is its entry under `Attributes:`. Its metadata may name another type as "flag".
    """
    fields: dict[str, Any] = {}
    for group in groups:
        helps = {a.arg_name: a.description for a in docstring_parser.parse(group.__doc__).params}
        hints = typing.get_type_hints(group)
        for field in dataclasses.fields(group):
            kind = field.metadata.get("flag", hints[field.name])
            text = " ".join((helps.get(field.name) or "").split())
            kind = Switch if kind is bool else Optional[kind]  # noqa: UP045
            fields.setdefault(field.name, Annotated[kind, tyro.conf.arg(help=text)])
    defaults = [(name, kind, dataclasses.field(default=None)) for name, kind in fields.items()]
    return dataclasses.make_dataclass("Flags", defaults, frozen=True)


def is_switch(annotation: Any) -> bool:
    """Whether a flag of this type takes no value."""
    marks = getattr(annotation, "__metadata__", ())
    return annotation is bool or tyro.conf.DisallowNone in marks


def taken_by(
    method: Callable[..., Any], flags: dict[str, Any], whose: str, groups: Iterable[type] = ()
) -> dict[str, Any]:
    """The flags that were given. One that a task's `method` does not take is refused."""
    parameters, given = inspect.signature(method).parameters, given_options(flags)
    known = set(parameters)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        known.update(*map(names_of, groups))
    if foreign := [name for name in given if name not in known]:
        raise InputError(f"`{foreign[0]}` is no option {whose}.")
    return given
