"""The error that commands report without a traceback, and helpers for its messages."""

from collections.abc import Mapping


class SetupError(Exception):
    """A model, device or option cannot be used. The message is one line, with the cause and the fix."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_error(error: BaseException) -> str:
    """Return one line: the message of a `SetupError`, or the type and the first line of any other error."""
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {get_first_line(error)}"


def format_option(name: str) -> str:
    """Return the command-line option for a field name: `sigma_max` is `--sigma-max`."""
    return f"--{name.replace('_', '-')}"


def check_settings_unchanged(stored: Mapping[str, object], current: Mapping[str, object], subject: str) -> None:
    """Raise SetupError if `current` differs from the settings that the run in `subject` was started with."""
    if changed := [name for name in {**stored, **current} if stored.get(name) != current.get(name)]:
        changes = [f"{name} was {_format_value(stored, name)}, now {_format_value(current, name)}" for name in changed]
        summary = "; ".join(changes[:8])
        raise SetupError(f"{subject} was started with different settings ({summary}). Restore them or change --out")


def _format_value(settings: Mapping[str, object], name: str) -> str:
    return "none" if settings.get(name) is None else repr(settings[name])[:72]
