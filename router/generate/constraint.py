"""What a client asks its answer to look like, in any server's spelling, as an expression of llguidance's Lark."""

import json
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from llguidance import regex_to_lark

from router.api.body import load_json
from router.api.openai.text_body import Schema, StructuredOutputs, TextBody
from router.errors import invalid

# Room to indent, but not to write blanks until `max_tokens`, as small models otherwise do.
_SPACED = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_COMPACT = {"whitespace_flexible": False}
_CLIENT_OPTIONS = ("coerce_one_of", "lenient")  # llguidance's errors advise these
_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "json_schema",
    "regex",
)
_spellings, _UNSAID = attrgetter(*_FIELDS), (None,) * len(_FIELDS)


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a client asked the answer to look like."""

    param: str
    schema: Schema | None = None
    regex: str | None = None
    choices: list[str] | None = None
    compact: bool = False

    def expression(self) -> str:
        if self.schema is not None:
            return self._json(self.schema)
        if self.regex:
            return f"/{regex_to_lark(self.regex)}/"
        if self.choices:
            return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choices)
        raise invalid(self.param, "is empty. Give the schema, pattern or choices to follow.")

    def _json(self, schema: Any) -> str:
        if isinstance(schema, str):
            try:
                schema = load_json(schema)
            except ValueError as error:
                raise invalid(self.param, f"must be a JSON schema: {error}.") from None
            if not isinstance(schema, dict):
                raise invalid(self.param, "must be a JSON schema, which is an object.")
        given = schema.get("x-guidance")
        kept = {name: given[name] for name in _CLIENT_OPTIONS if isinstance(given, dict) and name in given}
        return "%json " + json.dumps(schema | {"x-guidance": kept | (_COMPACT if self.compact else _SPACED)})


def constraint_of(body: TextBody) -> Constraint | None:
    """Reads every spelling of structured output."""
    if _spellings(body) == _UNSAID:
        return None
    asked = []
    if (form := body.response_format) and form.type == "regex":
        asked.append(Constraint("response_format", regex=form.regex))
    elif form and form.type != "text":
        schema = form.json_schema.schema if form.json_schema else form.schema
        if schema is None and form.type == "json_object":
            schema = {"type": "object"}
        asked.append(Constraint("response_format", schema))

    outputs = body.structured_outputs or StructuredOutputs()
    for name in ("grammar", "structural_tag", "whitespace_pattern"):
        if getattr(outputs, name) is not None:
            raise invalid(f"structured_outputs.{name}", "is not supported. Leave it out.", "unsupported_parameter")
    compact = bool(outputs.disable_any_whitespace)
    others = (
        Constraint("structured_outputs.json", outputs.json, compact=compact),
        Constraint(
            "structured_outputs.json_object", {"type": "object"} if outputs.json_object else None, compact=compact
        ),
        Constraint("structured_outputs.regex", regex=outputs.regex),
        Constraint("structured_outputs.choice", choices=outputs.choice),
        Constraint("guided_json", body.guided_json),
        Constraint("guided_regex", regex=body.guided_regex),
        Constraint("guided_choice", choices=body.guided_choice),
        Constraint("json_schema", body.json_schema),
        Constraint("regex", regex=body.regex),
    )
    asked += [other for other in others if (other.schema, other.regex, other.choices) != (None, None, None)]
    if len(asked) > 1:
        raise invalid(asked[1].param, f"can't go with `{asked[0].param}`. Give one of them.")
    return asked[0] if asked else None
