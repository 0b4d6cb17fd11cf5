"""Chat templates, in a Jinja sandbox with the extensions that Hugging Face checkpoints rely on."""

import json
import math
import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router import limits


class _Generation(Extension):
    """`{% generation %}` marks text for training. Serving just renders what is inside."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Budget(threading.local):
    deadline = math.inf


class _Sandbox(ImmutableSandboxedEnvironment):
    """Some templates take time in the square of the number of messages. Their loops all look up attributes or items."""

    budget = _Budget()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._check_time()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._check_time()
        return super().getitem(obj, argument)

    def _check_time(self) -> None:
        if time.monotonic() > self.budget.deadline:
            _refuse(f"it takes more than {limits.TEMPLATE_SECONDS} s. Send fewer messages or tools.")


def render_within_limits(template: Template, variables: dict[str, Any]) -> str:
    SANDBOX.budget.deadline = time.monotonic() + limits.TEMPLATE_SECONDS
    parts, length = [], 0
    try:
        for part in template.generate(variables):
            parts.append(part)
            if (length := length + len(part)) > limits.TEMPLATE_LENGTH:
                _refuse(f"it prints more than {limits.TEMPLATE_LENGTH} characters.")
    finally:
        SANDBOX.budget.deadline = math.inf
    return "".join(parts)


@lru_cache(64)
def prints_strings(template: Template) -> bool:
    """False for a vision model's template that takes every content to be a list of parts."""

    def prints(content: object) -> bool:
        with suppress(Exception):
            return "Hello" in render_within_limits(template, {"messages": [{"role": "user", "content": content}]})
        return False

    return prints("Hello") or not prints([{"type": "text", "text": "Hello"}])


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
