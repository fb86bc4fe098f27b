"""Log formats: plain text if stderr is a terminal, otherwise JSON Lines."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from sigmaserve_models.utils.errors import SetupError

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)


def build_log_fields(**values: Any) -> dict[str, Any]:
    """Return the `extra` argument that adds structured fields to a log record. None values are omitted."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return _JSON_ENCODER.encode(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname} "
        pairs = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}{pairs}"
        # Escape control characters, which a terminal would interpret.
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def log_unexpected_cause(error: BaseException) -> None:
    """Log the traceback of a start-up error, unless it originates in a `SetupError`, whose message says enough."""
    while isinstance(error, SetupError) and error.__cause__:
        error = error.__cause__
    if not isinstance(error, SetupError):
        logging.getLogger(__name__).error("Unexpected %s", type(error).__name__, exc_info=error)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # No format shows the caller, the thread or the process. The Logging HOWTO names these switches.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    for package in ("sigmaserve", "sigmaserve_models"):
        logging.getLogger(package).setLevel(logging.INFO)
