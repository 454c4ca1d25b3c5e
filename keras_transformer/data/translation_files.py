"""Text pairs from the files that translators keep: TMX, XLIFF and gettext."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree
from translate.storage import pypo, tmx, xliff, xliff2

from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.lines import opened

Pair = tuple[str, str]

_LARGEST_WHOLE_FILE = 2**28  # In bytes
_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NOT_YET_TRANSLATED = ("new", "needs-translation")


def tmx_pairs(path: Path, columns: Pair) -> Iterator[Pair]:
    """Columns are languages, or 1 for the header's source language and 2 for the only other."""
    languages = columns if not columns[0].isdecimal() else _in_order(_two_languages(path), columns)
    seen: set[str] = set()
    for _, texts in _tmx_units(path):
        seen.update(texts)
        yield _in_language(texts, languages[0]), _in_language(texts, languages[1])
    if missing := [each for each in languages if not _in_language(dict.fromkeys(seen, "x"), each)]:
        raise InputError(f"{path} has no text in {missing[0]}, only in {sorted(seen)!r:.200}.")


def xliff_pairs(path: Path, columns: Pair) -> Iterator[Pair]:
    content = _whole(path)
    kind = (
        xliff2.Xliff2File
        if b"xliff:document:2." in content[:4096].replace(b"\0", b"")
        else xliff.xlifffile
    )
    try:
        units = kind.parsestring(content).units
    except (etree.XMLSyntaxError, AssertionError, ValueError) as error:
        raise InputError(f"{path} is damaged or is no XLIFF file: {error!s:.200}") from None
    for unit in units:
        states = {node.get("state") for node in unit.xmlelement.iterchildren("{*}target")}
        if unit.istranslatable():
            target = "" if states & {*_NOT_YET_TRANSLATED} else unit.target
            yield _in_order((unit.source or "", target or ""), columns)


def po_pairs(path: Path, columns: Pair) -> Iterator[Pair]:
    """A fuzzy entry counts as untranslated. One with plurals gives its first two forms."""
    lines = _whole(path).splitlines()  # The parser would take the first line's end for all.
    try:
        units = pypo.pofile(io.BytesIO(b"\n".join([*lines, b""]))).units
    except (ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is damaged or is no gettext file: {error!s:.200}") from None
    for unit in (unit for unit in units if unit.istranslatable()):
        for source, target in zip(_forms(unit.source), _forms(unit.target), strict=False):
            yield _in_order((source, "" if unit.isfuzzy() else target), columns)


def _forms(text: Any) -> list[str]:
    return [str(form) for form in getattr(text, "strings", [text or ""])]


def _in_order(sides: Pair, columns: Pair) -> Pair:
    if sorted(columns) != ["1", "2"]:
        raise InputError(
            f"`columns` must be 1 2, or 2 1 for the other direction, but is {columns}."
        )
    return sides if columns[0] == "1" else (sides[1], sides[0])


def _whole(path: Path) -> bytes:
    with opened(path) as stream:
        content = stream.read(_LARGEST_WHOLE_FILE + 1)
    if len(content) > _LARGEST_WHOLE_FILE:
        raise InputError(f"{path} is over {_LARGEST_WHOLE_FILE:,} bytes. Split it, or use TMX.")
    return content


def _tmx_units(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The header's source language, and each unit's texts by language, one unit at a time."""
    source = ""
    with opened(path) as stream:
        try:
            for _, element in etree.iterparse(
                stream, tag=("{*}header", "{*}tu"), resolve_entities=False
            ):
                if etree.QName(element).localname == "header":
                    source = _code(element.get("srclang", ""))
                    continue
                unit = tmx.tmxunit.createfromxmlElement(element)
                unit.namespace = etree.QName(element).namespace
                texts = {
                    _code(node.get(_XML_LANGUAGE) or node.get("lang", "")): unit.getNodeText(node)
                    or ""
                    for node in unit.getlanguageNodes()
                }
                element.getparent().remove(element)
                yield source, texts
        except etree.XMLSyntaxError as error:
            raise InputError(f"{path} is damaged or is no TMX file: {error!s:.200}") from None


def _two_languages(path: Path) -> Pair:
    source, found = "", {}
    for header_language, texts in _tmx_units(path):
        source = header_language
        found.update(dict.fromkeys(texts))
        if len(found) > 2:
            break
    if len(found) != 2:
        raise InputError(
            f"{path} has the languages {list(found)!r:.200}. Choose two with `columns`."
        )
    first, second = found
    is_swapped = source == second or (source != first and source[:2] == second[:2] != first[:2])
    return (second, first) if is_swapped else (first, second)


def _in_language(texts: dict[str, str], language: str) -> str:
    """`de` also finds `de-DE`."""
    wanted = _code(language)
    regional = (text for code, text in texts.items() if code.startswith(f"{wanted}-"))
    return texts[wanted] if wanted in texts else next(regional, "")


def _code(language: str) -> str:
    return language.lower().replace("_", "-")
