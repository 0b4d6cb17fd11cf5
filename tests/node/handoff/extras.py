import os
from importlib.util import find_spec

import pytest


def needs(extra):
    if not find_spec(extra):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"the {extra} extra is not installed")
