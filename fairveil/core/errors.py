"""The exceptions that end a command with exit code 2 and no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

MAX_NAME_LENGTH = 100
_IS_ESTIMATOR_CALL = ContextVar("is_estimator_call", default=False)


class UserError(ValueError):
    """Invalid settings or data.

    The message names the file, key or column that is invalid, and says how to correct it.
    """


class WorkersLostError(OSError):
    """An infrastructure fault. Running the same command again resumes the study."""


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Quote up to `max_count` names for a message."""
    quoted = [
        repr(text if len(text := str(name)) <= MAX_NAME_LENGTH else f"{text[:MAX_NAME_LENGTH]}…")
        for name in names
    ]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or else lists them."""
    names = list(candidates)
    matches = get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from {format_names(names, 30)}."


def format_key(name: str) -> str:
    """Spell the parser option `name` for a message, as the user's interface does.

    That is `data.day_first (--day-first)` for a study or a command, and `day_first` for an
    estimator.
    """
    return name if _IS_ESTIMATOR_CALL.get() else f"data.{name} (--{name.replace('_', '-')})"


def format_setting(study_key: str) -> str:
    """Spell a setting as the user wrote it: `data.bounds` in a study, `bounds` for an estimator."""
    return study_key.partition(".")[2] if _IS_ESTIMATOR_CALL.get() else study_key


def select_hint(for_study: str, for_estimator: str) -> str:
    """Return the hint that applies to the interface through which the user called."""
    return for_estimator if _IS_ESTIMATOR_CALL.get() else for_study


@contextmanager
def name_estimator_arguments() -> Iterator[None]:
    """Make the messages that are raised within this context name an estimator's arguments."""
    token = _IS_ESTIMATOR_CALL.set(True)
    try:
        yield
    finally:
        _IS_ESTIMATOR_CALL.reset(token)
