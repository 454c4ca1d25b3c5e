"""Writes docs/reference.md and tests/product/surface.txt from the signatures and docstrings.

Run `python docs/make_reference.py` after you change a public name, argument, docstring or flag.
"""

import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import tyro
from docstring_parser.attrdoc import AttributeDocstrings

import keras_transformer as kt
from keras_transformer.cli.commands import COMMANDS

ROOT = Path(__file__).parents[1]
# Public methods return these, but they are not names in `keras_transformer`.
RESULT_TYPES = """AttentionMaps Chat Entity Evaluation Hypothesis LabelReport LabelScores MaskedLoss
    Perplexity Prediction RetrievalReport ScoreReport SearchResult""".split()
INTRODUCTION = """# Reference

This page lists everything that is public. Anything else in the package may change in any release.
The names are in `keras_transformer`, apart from the result types and the groups of options. The
fields of such a group are the keywords that a task takes as `**options`. Layers and models also
take Keras's `name` and `dtype`.

`python docs/make_reference.py` writes this page from the docstrings, so make your changes there."""


class Entry(typing.NamedTuple):
    """A public class, function, method or property, with the arguments that it takes."""

    name: str
    value: Any
    parameters: list[inspect.Parameter] | None


class Flag(typing.NamedTuple):
    """An argument of a command, as `--help` shows it."""

    name: str
    values: str
    default: Any
    help: str


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("keras_transformer")


def public_values() -> dict[str, Any]:
    values = {}
    for name in kt.__all__:
        value = getattr(kt, name)
        if inspect.ismodule(value):
            values |= {f"{name}.{each}": getattr(value, each) for each in sorted(value.__all__)}
        else:
            values[name] = value
            values |= {group.__name__: group for group in getattr(value, "option_groups", ())}
    modules = [module for name, module in sys.modules.items() if name.startswith(kt.__name__)]
    for name in RESULT_TYPES:
        (values[name],) = {vars(module)[name] for module in modules if name in vars(module)}
    return values


def parameters_of(function: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self" and not parameter.name.startswith("_"):
            yield parameter.replace(annotation=parameter.empty)


def entries_of(name: str, value: Any) -> Iterator[Entry]:
    """A value itself and, for a class, the members that it adds to those of Keras."""
    is_class = inspect.isclass(value)
    is_made_elsewhere = value is kt.Corpus or (is_class and issubclass(value, Exception))
    yield Entry(name, value, None if is_made_elsewhere else list(parameters_of(value)))
    if (
        not is_class
        or name.endswith("Options")
        or kt.attention.AttentionMethod in value.__mro__[1:]
    ):
        return  # Only the fields of options are public, and a way to attend has its base's members.
    ours = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
    theirs = {member for base in value.__mro__ if not is_ours(base) for member in vars(base)}
    for member in sorted(ours - (theirs - {"call", "compile"})):
        found = inspect.getattr_static(value, member)
        if member.startswith("_"):
            continue
        if isinstance(found, property | functools.cached_property):
            yield Entry(f"{name}.{member}", found, None)
        elif inspect.isroutine(getattr(value, member)):
            yield from entries_of(f"{name}.{member}", getattr(value, member))


def parsed(text: str | None) -> docstring_parser.Docstring:
    return docstring_parser.parse(text or "", docstring_parser.DocstringStyle.GOOGLE)


def argument_docs(value: Any) -> dict[str, str]:
    """From a docstring's `Args`, and from the strings that follow a class's fields."""
    docs = {each.arg_name: each.description for each in parsed(value.__doc__).params}
    for base in filter(is_ours, reversed(getattr(value, "__mro__", ()))):
        if "__annotations__" in vars(base):
            fields = AttributeDocstrings().get_attr_docs(base)
            docs |= {name: text for name, (text, *_) in fields.items()}
    return {name: " ".join((text or "").split()) for name, text in docs.items()}


def parts_of(annotation: Any) -> Iterator[Any]:
    """An annotation, and everything that is nested in it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts_of(argument)


def flags_of(command: Any) -> Iterator[Flag]:
    docs, hints = argument_docs(command), typing.get_type_hints(command, include_extras=True)
    for name, parameter in inspect.signature(command).parameters.items():
        parts = list(parts_of(hints[name]))
        settings = [part for part in parts if hasattr(part, "metavar")]  # Of `tyro.conf.arg`
        text = next((each.help for each in settings if each.help), docs.get(name, ""))
        groups = [
            part for part in parts if inspect.isclass(part) and dataclasses.is_dataclass(part)
        ]
        if tyro.conf.Suppress in parts:
            continue
        if groups:
            yield from flags_of(groups[0])
        elif tyro.conf.Positional in parts:
            metavar = next((each.metavar for each in settings if each.metavar), name.upper())
            yield Flag(metavar, "", None, text)
        else:
            literals = [part for part in parts if typing.get_origin(part) is typing.Literal]
            choices = [str(choice) for each in literals for choice in typing.get_args(each)]
            if bool in parts and type(None) in parts and tyro.conf.DisallowNone not in parts:
                choices = ["True", "False"]
            flag = name.replace("_", "-")
            values = f" {{{','.join(choices)}}}" if choices else ""
            if bool in parts and not choices and parameter.default is not False:
                values = f", --no-{flag}"
            yield Flag(f"--{flag}", values, parameter.default, text)


def as_markdown(text: str) -> str:
    """Fences a docstring's examples, and keeps a `<token>` from being read as HTML."""
    paragraphs = []
    for paragraph in text.strip("\n").split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif not paragraph.startswith("    "):
            paragraph = re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", paragraph)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def description(value: Any) -> Iterator[str]:
    """The text of a docstring, unless Python made it up, as it does for a named tuple."""
    is_generated = (value.__doc__ or "").startswith(f"{getattr(value, '__name__', '')}(")
    docstring = parsed(None if is_generated else value.__doc__)
    if docstring.description:
        yield as_markdown(docstring.description)
    for section in docstring.meta:
        if section not in docstring.params:
            kind = getattr(section, "type_name", None)
            text = f"`{kind}`. {section.description}" if kind else section.description
            yield as_markdown(f"{section.args[0].capitalize()}: {text}")


def bullets(docs: dict[str, str]) -> str:
    return "\n".join(as_markdown(f"- `{a}`: {b}" if b else f"- `{a}`") for a, b in docs.items())


def section_of(entry: Entry) -> Iterator[str]:
    if entry.parameters is not None:
        call = f"{entry.name}{inspect.Signature(entry.parameters)}"
        yield f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"
    sources = [entry.value]
    if inspect.isclass(entry.value) and entry.parameters and is_ours(entry.value.__init__):
        sources.append(entry.value.__init__)
    for source in sources:
        yield from description(source)
        yield bullets(argument_docs(source))


def link(name: str, label: str | None = None) -> str:
    return f"[`{label or name}`](#{name.lower().replace('.', '').replace(' ', '-')})"


def reference() -> str:
    values = public_values()
    commands = {f"keras-transformer {name}": command for name, command in COMMANDS.items()}
    parts = [INTRODUCTION, "Python: " + ", ".join(map(link, values))]
    parts.append("Commands: " + ", ".join(link(name, name.split()[1]) for name in commands))
    first_names: dict[Any, str] = {}
    for name, value in values.items():
        own, *members = entries_of(name, value)
        properties, inherited, sections = {}, [], []
        for member in members:
            short_name = member.name.rpartition(".")[2]
            function = getattr(member.value, "__func__", member.value)
            if member.parameters is None:
                properties[f".{short_name}"] = " ".join((member.value.__doc__ or "").split())
            elif first_names.setdefault(function, member.name) == member.name:
                sections += [f"### {member.name}", *section_of(member)]
            else:  # A method that several classes share is described once.
                inherited.append(link(first_names[function], short_name))
        parts += [f"## {name}", *section_of(own)]
        parts += ["Properties:", bullets(properties)] if properties else []
        parts += [f"Shared methods: {', '.join(inherited)}."] if inherited else []
        parts += sections
    for name, command in commands.items():
        docs = {}
        for flag in flags_of(command):
            has_default = flag.default not in (None, False, "", (), inspect.Parameter.empty)
            words = flag.default if isinstance(flag.default, tuple) else [flag.default]
            default = f" Default: `{' '.join(map(str, words))}`." if has_default else ""
            docs[flag.name + flag.values] = (flag.help + default).strip()
        parts += [f"## {name}", *description(command), bullets(docs)]
    return "\n\n".join(filter(None, parts)) + "\n"


def surface() -> str:
    """A line for each name, argument and flag, with its default and any place in the order."""
    lines = set()
    for name, value in public_values().items():
        for entry in entries_of(name, value):
            lines.add(entry.name)
            for place, parameter in enumerate(entry.parameters or (), 1):
                where = f" at {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
                lines.add(f"{entry.name}({parameter}){where}")
    for name, command in COMMANDS.items():
        lines |= {f"keras-transformer {name} {a.name}{a.values}" for a in flags_of(command)}
    return "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(reference(), "utf-8")
    (ROOT / "tests/product/surface.txt").write_text(surface(), "utf-8")
