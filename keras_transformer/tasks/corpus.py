"""`Corpus`, which offers the readers of all tasks under one name."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.examples import read_labelled, read_pairs
from keras_transformer.data.lines import check_file, read_lines
from keras_transformer.data.table_file import TableFile, format_of
from keras_transformer.errors import InputError
from keras_transformer.files import PathLike
from keras_transformer.tasks.embed import files as pair_files
from keras_transformer.tasks.generate import files as language_files
from keras_transformer.tasks.tag import files as entity_files

Pair = tuple[str, str]


class Corpus(BaseCorpus):
    """An iterable of examples, such as (source, target) strings. Make one with a `from_` method."""

    @classmethod
    def from_files(cls, source: PathLike, target: PathLike, *, encoding: str = "utf-8") -> "Corpus":
        """Two files, plain or `.gz`, in which line n translates line n."""
        paths = (Path(source), Path(target))
        for path in paths:
            check_file(path)
        read = functools.partial(_aligned_pairs, *paths, encoding)
        return cls(f"{source} and {target}", read, (*paths, encoding))

    @classmethod
    def from_table(
        cls,
        path: PathLike,
        columns: Sequence[str | int] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> "Corpus":
        """Two columns of a table or a translator's file, plain or `.gz`.

        Args:
            path: The file.
            columns: Source and target, by name or by number from 1. In TMX and XLIFF, languages.
                By default those of known names, such as `source` and `target`, or the first two
                of a table without names.
            format: "tsv", "csv", "xlsx", "jsonl" (which reads a JSON document too), "parquet",
                "tmx", "xliff" or "po"; by default what the file's name says.
            header: Whether the first row holds names. It is needed where that cannot be told.
            delimiter: The separator, if it is no tab, or both comma and semicolon would fit.
            quoted: Whether a TSV's quotes wrap cells, as a spreadsheet's do, or are text.
            encoding: The text encoding. XML names its own, and so may a gettext file.
            sheet: The name of the sheet, in an Excel workbook that has several.
        """
        chosen = _chosen(columns, (2,), "two: the source and the target")
        file = _table_file(path, format, header, delimiter, quoted, encoding, sheet)
        return cls(str(path), functools.partial(read_pairs, file, chosen), _identity(file, chosen))

    @classmethod
    def from_labels(
        cls,
        path: PathLike,
        columns: Sequence[str | int] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        pairs: bool = False,
    ) -> "Corpus":
        """For a `Classifier`: the columns (text, label), or (text, pair, label), of a table.

        By default they are those of known names, such as `text` and `label`, or the first of a
        table without names. With `pairs`, there must be three. A label may be a number or a list.
        `from_table` explains the other arguments.
        """
        form = "two texts and their label" if pairs else "the text, any second text, and the label"
        chosen = _chosen(columns, (3,) if pairs else (2, 3), form)
        file = _table_file(path, format, header, delimiter, quoted, encoding, sheet)
        read = functools.partial(read_labelled, file, chosen, pairs)
        return cls(str(path), read, _identity(file, chosen) + ("pairs",) * pairs)

    @classmethod
    def from_pairs(
        cls,
        path: PathLike,
        columns: Sequence[str | int] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> "Corpus":
        """For an `Embedder`: (anchor, positive) with any negatives, or (text, text, score).

        By default the columns are those of known names, such as `anchor`, `positive` and
        `negative`, or `sentence1`, `sentence2` and `score`; or the two or three of a table without
        names. A third column of numbers has scores. `from_table` explains the other arguments.
        """
        chosen = _chosen(columns, range(2, 1000), "two texts, and then any negatives or a score")
        file = _table_file(path, format, header, delimiter, quoted, encoding, sheet)
        read = functools.partial(pair_files.read_examples, file, chosen)
        return cls(str(path), read, _identity(file, chosen, "matches"))

    @classmethod
    def from_entities(
        cls,
        path: PathLike,
        columns: Sequence[str | int] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> "Corpus":
        """For a `Tagger`: each text with its entities as (start, end, label), in characters.

        The file has a word a row, as CoNLL has (`format="conll"`), or the records of Hugging Face,
        doccano, Prodigy, Label Studio or spaCy. `columns` choose the words and their tags, or the
        text and its entities, and by default they are found. `from_table` explains the other
        arguments.
        """
        chosen = _chosen(columns, (2,), "two: the words and their tags")
        file = _table_file(path, format, header, delimiter, quoted, encoding, sheet)
        identity: tuple[Any, ...] = (file.path, chosen and list(chosen), file.format, encoding)
        if (later := (header, delimiter, quoted, sheet)) != (None,) * 4:
            identity += later  # Only then, so that a stored run's cache keeps its name.
        return cls(str(path), functools.partial(entity_files.read_examples, file, chosen), identity)

    @classmethod
    def from_text(cls, path: PathLike, *, encoding: str = "utf-8") -> "Corpus":
        """For a `Generator`: a file of plain text, or `.gz`, as the passages of one document."""
        check_file(file := Path(path))
        read = functools.partial(language_files.read_passages, file, encoding)
        return cls(str(path), read, (file, "text", encoding))

    @classmethod
    def from_chats(
        cls,
        path: PathLike,
        columns: Sequence[str | int] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> "Corpus":
        """For a `Generator`: chats or documents.

        Chats have the shapes of OpenAI, ShareGPT, Alpaca or TRL, and documents the key "text".
        `columns` choose a question and its answer, or one column of chats or of documents.
        `from_table` explains the other arguments.
        """
        chosen = _chosen(columns, (1, 2), "a question and its answer, or one of chats or texts")
        file = _table_file(path, format, header, delimiter, quoted, encoding, sheet)
        read = functools.partial(language_files.read_examples, file, chosen)
        return cls(str(path), read, _identity(file, chosen, bool(chosen)))

    @classmethod
    def from_tfds(
        cls,
        name: str,
        languages: tuple[str, str],
        *,
        split: str = "train",
        data_dir: PathLike | None = None,
    ) -> "Corpus":
        """A TensorFlow Datasets corpus, such as "wmt14_translate/de-en", downloaded on first use.

        `languages` are the source's and the target's key, in either order of the name.
        """
        from keras_transformer.data import tfds_reader

        builder = tfds_reader.prepared_builder(name, languages, split, data_dir)
        read = functools.partial(tfds_reader.read_pairs, builder, languages, split)
        shards = sorted(Path(builder.data_dir).glob("*.tfrecord*"))
        return cls(f"{name} ({split})", read, (*shards, tuple(languages), split))


def _chosen(
    columns: Sequence[str | int] | None, counts: Sequence[int], form: str
) -> tuple[str, ...] | None:
    if columns is None:
        return None
    chosen = (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
    if len(chosen) not in counts:
        raise InputError(f"`columns` must be {form}.")
    return chosen


def _table_file(path: PathLike, format: str | None, *options: Any) -> TableFile:
    return TableFile(Path(path), format_of(Path(path), format), *options)


def _identity(file: TableFile, chosen: tuple[str, ...] | None, *more: Any) -> tuple[Any, ...]:
    """It names the token cache that a stored run resumes on, so new parts only ever go last."""
    options = (file.format, file.header, file.delimiter, file.quoted, file.encoding)
    first_two = ("1", "2")  # How stored runs spell that none were chosen
    added = ("chosen",) * (chosen == first_two) + (file.sheet,) * (file.sheet is not None)
    return (file.path, chosen or first_two, *more, *options, *added)


def _aligned_pairs(source: Path, target: Path, encoding: str) -> Iterator[Pair]:
    counts = [0, 0]
    unpaired_text = False
    for left, right in itertools.zip_longest(
        read_lines(source, encoding), read_lines(target, encoding)
    ):
        counts[0] += left is not None
        counts[1] += right is not None
        if left is not None and right is not None:
            yield left, right
        elif (left or right or "").strip():  # Blank lines at the end of one file shift nothing.
            unpaired_text = True
    if unpaired_text:
        raise InputError(
            f"{source} has {counts[0]} lines but {target} has {counts[1]}. "
            "Each line of one must translate the same line of the other."
        )
