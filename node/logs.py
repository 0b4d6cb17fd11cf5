"""Log lines, the same from every process.

A record may carry `extra={"request_id": ..., "fields": {...}}`. Its message says all that a person needs, and the
fields say it again for programs.
"""

import io
import logging
import sys
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

tasks = logging.getLogger("baton.tasks")  # each rank's part in each request

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


class LogSettings(Struct, frozen=True):
    level: Level = "info"
    format: Format = "text"


def printable(text: str) -> str:
    """Escapes control characters, so that the text can neither start a line nor steer a terminal."""
    return text if text.isprintable() else text.translate(_CONTROLS)


@lru_cache(1)
def _time_of_day(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


class _Line(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        line = f"{_time_of_day(int(record.created))} {record.levelname:7} {self._process}: {record.message}"
        return printable(f"{line} (request {request_id})" if request_id else line)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "message": _encodable(record.getMessage()),
            **getattr(record, "fields", {}),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = _encodable(self.formatException(record.exc_info))
        return msgspec.json.encode(line).decode()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # a path that is not UTF-8 has lone surrogates


class _Printed(io.TextIOBase):
    """Stands in for stdout or stderr, so that what Baton and its libraries print is JSON too."""

    def __init__(self, handler: logging.Handler) -> None:
        self._handler = handler
        self._pending = ""

    def write(self, text: str) -> int:
        self._pending = (self._pending + text).rpartition("\r")[2]  # a progress bar leaves only its last state
        if self._pending.endswith("\n"):
            message, self._pending = self._pending.strip(), ""
            level = logging.ERROR if message.startswith("Error:") else logging.INFO
            if message:
                self._handler.handle(logging.LogRecord("baton", level, "", 0, message, None, None))
        return len(text)


def _without_bad_http(record: logging.LogRecord) -> bool:
    """aiohttp's report of a malformed request quotes it, key and all. The client gets the cause in its 400."""
    return not (record.exc_info and type(record.exc_info[1]).__module__ == "aiohttp.http_exceptions")


def start_logging(settings: LogSettings, process: str) -> None:
    """Only Baton's own loggers follow the level: libraries print prompts and headers at debug level."""
    logging._srcfile, logging.logThreads, logging.logMultiprocessing = None, False, False  # no line shows these
    handler = logging.StreamHandler()
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("baton").setLevel(settings.level.upper())
    logging.getLogger("aiohttp.server").addFilter(_without_bad_http)
    if settings.format == "json":
        handler.setFormatter(_Json(process))
        sys.stdout, sys.stderr = _Printed(handler), _Printed(handler)
        sys.excepthook = lambda *error: logging.error("the process can't go on", exc_info=error)
    else:
        handler.setFormatter(_Line(process))
        tasks.disabled = settings.level != "debug"  # in text logs, the router's one line per request is enough
