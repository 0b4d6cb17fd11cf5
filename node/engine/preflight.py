"""Tries a text model's config before its weights are downloaded. A child does it, so the engine never imports torch."""

import subprocess
import sys
from pathlib import Path

from adapter.wire import Decoder, encode
from node.settings import ModelSettings, RankSettings, Sharding, StartupError

_REFUSED = 3  # the child's exit status; its output ends with a NUL and the cause
_Request = tuple[str, ModelSettings, Sharding]


def preflight(settings: RankSettings, folder: Path) -> None:
    """Raises StartupError for a model that can't run. Any other failure is left for the ranks to meet, and report."""
    request = encode((str(folder), settings.model, settings.sharding))
    child = subprocess.run([sys.executable, "-P", "-m", __name__], input=request, capture_output=True)
    if child.returncode == _REFUSED:
        raise StartupError(child.stdout.rpartition(b"\0")[2].decode())


def _main() -> None:
    from node.text.models.model import check_config

    folder, settings, sharding = Decoder[_Request](_Request)(sys.stdin.buffer.read())
    try:
        check_config(Path(folder), settings, sharding)
    except StartupError as refusal:
        sys.stdout.flush()
        sys.stdout.buffer.write(f"\0{refusal}".encode())
        sys.exit(_REFUSED)


if __name__ == "__main__":
    _main()
