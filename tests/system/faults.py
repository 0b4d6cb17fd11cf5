"""Makes a real rank's step hold, stick, raise or crash at an exact place in a request."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from tests.processes import until


def _first_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def injecting(code, folder):
    """The environment in which each Python process runs `code` as it starts."""
    (folder / "sitecustomize.py").write_text(code)
    return _first_on_path(folder)


class Faults:
    """Start the ranks with `env`."""

    def __init__(self, folder):
        self._fault, self._struck = folder / "fault", folder / "struck"
        self.env = _first_on_path(Path(__file__).with_name("injected")) | {"FAULTS_FOLDER": str(folder)}

    @contextmanager
    def planted(self, kind, *, at, seed=None):
        """Strikes the step that follows `at` output tokens or denoising steps, of any request or that with `seed`.

        `hold` makes one step last until the block ends, and `stick` makes one sleep for ever. `raise` and `exit`
        strike each time.
        """
        self._struck.unlink(missing_ok=True)
        draft = self._fault.with_suffix(".new")
        draft.write_text(json.dumps({"kind": kind, "at": at, "seed": seed}))
        draft.rename(self._fault)
        try:
            yield
        finally:
            self._fault.unlink()

    def victim(self):
        """Waits until a step holds or sticks, and gives its rank's pid."""
        until(self._struck.is_symlink, "a step is struck")
        return int(self._struck.readlink().name)
