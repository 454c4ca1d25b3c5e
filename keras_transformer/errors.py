"""Our exceptions, and checks of plain arguments."""

import numbers
from collections.abc import Collection


class InputError(ValueError):
    """An argument, file or folder cannot be used. The message names the cause."""


class TrainingError(RuntimeError):
    """A run cannot go on. The message says why, and which checkpoint is kept."""


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run, after it had saved a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def check_at_least(minimum: int, **values: int | None) -> None:
    """Refuses anything but whole numbers from `minimum` up. None stands for a default."""
    for name, value in values.items():
        if value is not None and (not isinstance(value, numbers.Integral) or value < minimum):
            raise InputError(
                f"`{name}` must be a whole number of at least {minimum}, but is {value!r}."
            )


def check_number(minimum: float, below: float = float("inf"), **values: float | None) -> None:
    """Refuses numbers outside [minimum, below). None stands for a default."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and minimum <= value < below):
            upper = f" and below {below}" if below < float("inf") else ""
            raise InputError(f"`{name}` must be at least {minimum}{upper}, but is {value!r}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < float("inf")):
            raise InputError(f"`{name}` must be a number above 0, but is {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"`{name}` must be one of {list(choices)}, but is {value!r}.")
