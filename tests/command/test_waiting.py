"""Long waits are named on standard error, by the command alone."""

import os
import sys
import threading
from pathlib import Path

import pytest

from keras_transformer import waiting as module
from keras_transformer.waiting import waiting, waits_shown


def outlast_the_timers():
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0)


def test_a_long_wait_is_named_once_even_while_standard_error_is_muted(impatient, capfd):
    with waits_shown(), Path(os.devnull).open("w") as nowhere:
        number = sys.stderr.fileno()
        usual = os.dup(number)
        os.dup2(nowhere.fileno(), number)
        with waiting("Loading"):
            outlast_the_timers()
        os.dup2(usual, number)
        os.close(usual)
    assert capfd.readouterr() == ("", "Loading...\n")


def test_a_short_wait_is_silent_and_leaves_no_thread_even_if_it_fails(monkeypatch, capfd):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 1000)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), waits_shown(), waiting("Loading"):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before and capfd.readouterr() == ("", "")


def test_the_library_is_silent(impatient, capfd):
    with waiting("Loading"):
        outlast_the_timers()
    assert capfd.readouterr() == ("", "")
