"""Messages and progress bars, all on standard error."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

_SECONDS_TO_FIRST_LOG_LINE, _SECONDS_BETWEEN_LOG_LINES = 5, 15
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_muted = ContextVar("muted", default=False)


def say(message: str) -> None:
    if not _muted.get():
        _console.print(message)


@contextmanager
def muted(is_muted: bool = True) -> Iterator[None]:
    token = _muted.set(is_muted)
    try:
        yield
    finally:
        _muted.reset(token)


@contextmanager
def bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. A log file gets an occasional line in its place."""
    if _muted.get() or not _console.is_terminal:
        yield _log_lines(label, total)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=_console, refresh_per_second=2, speed_estimate_period=3600) as display:
        task = display.add_task(label, total=total)
        yield lambda amount: display.advance(task, amount)


def track(items: Iterable[Item], label: str, total: int = 0) -> Iterator[Item]:
    """`total` is for items that have no length."""
    with bar(label, length_hint(items, total)) as advance:
        for item in items:
            yield item
            advance(1)


def _log_lines(label: str, total: float) -> Callable[[float], None]:
    started = time.monotonic()
    done, due = 0.0, started + _SECONDS_TO_FIRST_LOG_LINE

    def advance(amount: float) -> None:
        nonlocal done, due
        done += amount
        now = time.monotonic()
        if done and now >= due:
            due = now + _SECONDS_BETWEEN_LOG_LINES
            left = timedelta(seconds=round((now - started) * max(total - done, 0) / done))
            say(f"{label}: {done / total:.0%}, {left} left")

    return advance
