"""Reading takes linear time, whatever fragment a file repeats."""

import contextlib
import time

import pytest
from documents import po, read, tmx, tmx_unit, unit_1, xliff_1

import keras_transformer as kt
from keras_transformer.tasks.translate.text.glossary import read_glossary

TABLE = ["1", '"', '""', '"a"\t', "a\t", '",', " ", "aA", '"\n']
CODES = ["{", "{{", "%1", "&lt;", "\\", "-", " ", '</ph>a <ph id="1">', "</ph> <ph>"]
FILES = [
    *(("a.tsv", 'a\tb\tc\n@ "\tb\tc\n', each) for each in TABLE),
    *(("a.csv", "a,b,c\n@ x,b,c\n", each) for each in TABLE),
    *(("terms.csv", "@ x,b,c\n", each) for each in TABLE),
    *(("a.jsonl", '{"a": "@ x", "b": "", "@": [null]}', each) for each in ("1", ".", "a.")),
    *(("a.tmx", tmx(tmx_unit(en="<ph>@a</ph>", de="@")), each) for each in CODES[:7]),
    *(("a.xlf", xliff_1(unit_1("<ph>@a</ph>", "<ph>@</ph>")), each) for each in CODES),
    *(("a.po", po('msgid "a"\nmsgstr "@"'), each) for each in ('"\n"a', "\\1", "\\", '" ')),
    *(("a.po", po("@"), each) for each in ("msgid ", 'msgid "', "#,\n", " ", 'msgid "\\\n')),
    ("a.po", po("", "@", "@"), "plural "),
]


def seconds(path, content):
    start = time.process_time()
    with contextlib.suppress(kt.InputError):
        if path.stem == "terms":
            path.write_text(content)
            read_glossary(path)
        else:
            read(path, content)
    return time.process_time() - start


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "frame", "fragment"), FILES, ids=lambda value: value[:9])
def test_ten_times_the_text_takes_about_ten_times_as_long(name, frame, fragment, tmp_path):
    short, long = (frame.replace("@", fragment * count) for count in (2000, 20_000))
    seconds(tmp_path / name, short)  # The first reading also loads libraries.
    assert seconds(tmp_path / name, long) < 40 * seconds(tmp_path / name, short) + 0.5
