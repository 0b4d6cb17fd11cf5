"""Log lines, the same from every process."""

import logging
from typing import Literal

from msgspec import Struct

Level = Literal["debug", "info", "warning", "error"]


class LogSettings(Struct, frozen=True):
    level: Level = "info"


class _Line(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" (request {request_id})" if request_id else "")


def start_logging(settings: LogSettings, process: str) -> None:
    """Only Baton's own loggers follow the level: libraries print prompts and headers when theirs is low."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Line(f"%(asctime)s %(levelname)-7s {process}: %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("baton").setLevel(settings.level.upper())
