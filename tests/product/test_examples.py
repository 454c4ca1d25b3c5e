"""The examples, and the Python snippets of the docs and docstrings."""

import doctest
import math
import re
import runpy

import keras
import numpy as np
import pytest
from helpers import ROOT, needs_tensorflow

import keras_transformer as kt

pytestmark = needs_tensorflow
DOWNLOADS = (pytest.mark.slow, pytest.mark.downloads)
PAGES = [
    pytest.param(page, marks=DOWNLOADS if 'from_pretrained("' in page.read_text() else ())
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")["main"]


# These beat their baselines in far fewer steps than they take by default.
SHORTER = {"translate_dates": {"steps": 220}, "gpt": {"steps": 300}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["translate_dates", "bert", "gpt", "vit", "forecast", "graph"])
def test_example_runs_and_beats_its_baseline(name):
    score, baseline = example(name)(**SHORTER.get(name, {}))
    assert math.isfinite(score) and math.isfinite(baseline)
    assert score > baseline * 1.03 and score > 0.4


@pytest.mark.slow
def test_dense_attention_finds_the_needle_that_a_window_cannot_see():
    found = example("long_range")(steps=200, names=("Dense", "Window"))
    assert found["Dense"][0] > 0.95 and found["Window"][0] < 0.2


@pytest.mark.matrix
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(trained)
    (tmp_path / "saved_models").symlink_to(ROOT / "saved_models")
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        # A `print` with a comment after it must print that.
        claims = re.sub(
            r"(?m)^print\((.*)\)  # (.*)", lambda m: f"assert str({m[1]}) == {m[2]!r}", snippet
        )
        exec(compile(claims, page.name, "exec"), names)
    assert names.keys() - {"__builtins__"}, "No snippet was found."


def test_docstring_examples():
    runner, names = doctest.DocTestRunner(), {"kt": kt, "np": np, "keras": keras}
    for name in kt.__all__:
        for test in doctest.DocTestFinder(recurse=False).find(getattr(kt, name), globs=names):
            runner.run(test)
    failed, attempted = runner.summarize()
    assert attempted > 10 and not failed
