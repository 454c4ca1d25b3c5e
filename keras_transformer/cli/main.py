"""Parsing the command line, and showing errors and warnings in its terms."""

import contextlib
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from keras_transformer.cli.commands import COMMANDS, flag_names, train
from keras_transformer.errors import InputError, TrainingError
from keras_transformer.options.training import TrainingConfig
from keras_transformer.training.interrupts import interrupts_delivered
from keras_transformer.waiting import waits_shown

_NAME = "keras-transformer"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    # A program that calls this with arguments of its own may not expect lines from another thread.
    waits = waits_shown() if arguments is None else contextlib.nullcontext()
    arguments = sys.argv[1:] if arguments is None else arguments
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if sys.stdout is None:
        print(f"{_NAME}: error: Standard output is closed.", file=sys.stderr)
        return 1
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]

    def show(kind: str, message: Any) -> None:
        print(f"{_NAME}: {kind}: {with_flags(str(message), arguments[0])}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), interrupts_delivered(), waits:
            warnings.showwarning = lambda message, *_, **__: show("warning", message)
            result = tyro.extras.subcommand_cli_from_dict(
                COMMANDS,
                prog=_NAME,
                args=arguments,
                description="Train, import, run and export Transformer models.",
            )
            if isinstance(result, TrainingConfig):
                train(result)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, TrainingError) as error:
        show("error", error)
        return 1
    except OSError as error:
        show("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        return 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    return 0


def with_flags(message: str, command: str) -> str:
    """Turns the `name` and `name=value` of a command's arguments into its flags."""
    switches = flag_names(command)

    def as_flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in switches:
            return found[0]
        flag = name.replace("_", "-")
        if switches[name] and value in ("True", "False"):
            return f"--{flag}" if value == "True" else f"--no-{flag}"
        return f"--{flag}" if value is None else f"--{flag} {value}"

    return re.sub(r"`(\w+)(?:=([^`]*))?`", as_flag, message)
