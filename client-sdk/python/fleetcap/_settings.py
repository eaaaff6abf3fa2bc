"""Turns settings into the text that the native code checks."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import TypeAlias

Time: TypeAlias = float | timedelta
Path: TypeAlias = str | os.PathLike[str]


def as_text(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """Leaves out those that are None."""
    return [(name, _text(value)) for name, value in settings.items() if value is not None]


def seconds(name: str, time: Time) -> float:
    """Checks a time that the native code does not see."""
    number = time.total_seconds() if isinstance(time, timedelta) else time
    if not (isinstance(number, int | float) and number >= 0):
        raise ValueError(f"{name}: {time!r} is not allowed; use a number of seconds, from 0")
    return number


def _text(value: object) -> str:
    if isinstance(value, str):
        # As it is, since str() would give the name of a member of an Enum.
        return value
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
