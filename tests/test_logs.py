"""The log formatters."""

import logging

from sigmaserve.logs import TextFormatter, build_log_fields


def test_text_formatter_escapes_control_characters():
    record = logging.makeLogRecord({"msg": "a\nb", "levelno": logging.INFO, **build_log_fields(model="\x1b[31m")})
    assert TextFormatter().format(record).endswith(r" a\nb model=\x1b[31m")
