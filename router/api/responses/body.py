"""The body of /v1/responses, and the neutral request that it makes."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field, to_builtins

from adapter.work import Count
from router import limits
from router.api.body import Unsupported
from router.api.chat_request import ChatRequest
from router.api.responses.items import add_item
from router.api.responses.record import Json
from router.api.responses.tools import Callee, Toolbox
from router.api.turns import Turns
from router.errors import invalid
from router.generate.chat_prompt import Chat, NamedTool, ToolChoice
from router.generate.constraint import Constraint
from router.generate.conversation import Tools
from router.generate.options import TextOptions, TopLogprobs

FIELD_NAMES = {"messages": "input", "function.parameters": "parameters", "logprobs": "top_logprobs"}

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]

_REPEATED = (
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "reasoning", "safety_identifier", "temperature", "text"),
    *("tool_choice", "tools", "top_logprobs", "top_p", "user"),
)


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = field(default_factory=lambda: TextFormat("text"))
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class ChosenTools(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ChosenTools"] | None = None


class ResponsesBody(TextOptions, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[dict[str, Any]], Meta(max_length=limits.MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None  # None stores it if the store is up
    background: bool = False
    max_output_tokens: Count | None = None
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    text: TextConfig = field(default_factory=TextConfig)
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    prompt_cache_key: str | None = None  # it is stored, and older routers take over only a job that has a string

    # These are only repeated in the response.
    metadata: Metadata = {}
    max_tool_calls: Count | None = None  # of hosted tools
    safety_identifier: str | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        if self.background and self.store is False:
            raise invalid("store", "can't be false for a background response, which is read from the store.")

    def output_limit(self) -> tuple[str, int | None]:
        if self.max_output_tokens is None and self.max_tokens is not None:
            return super().output_limit()
        return "max_output_tokens", self.max_output_tokens

    def settings(self, model: str) -> Json:
        repeated = {name: to_builtins(getattr(self, name)) for name in _REPEATED}
        return repeated | {"model": model, "store": self.store is not False, "truncation": "disabled"}

    def request(self, earlier: list[Json], items: list[Json], toolbox: Toolbox) -> ChatRequest:
        """`earlier` are the items of the previous responses. Their instructions don't carry over."""
        if not (earlier or items):
            raise invalid("input", "is required.", "missing_required_parameter")
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        for item in earlier:
            add_item(turns, item, "previous_response_id")
        for place, item in enumerate(items):
            add_item(turns, item, f"input[{place}]")
        effort = self.reasoning.effort
        tools, choice = self._tools(toolbox)
        chat = Chat(
            messages=turns.messages(),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=None if effort is None else effort != "none",
            variables=({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return ChatRequest(self, chat, self._constraint(), self.top_logprobs if scored else None)

    def _tools(self, toolbox: Toolbox) -> tuple[list[Json], ToolChoice]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return toolbox.functions, choice
        chosen = choice.tools or [] if choice.type == "allowed_tools" else [choice]
        names = {
            Callee(tool.name or "", tool.namespace).function_name
            for tool in chosen
            if tool.type in ("function", "custom")
        }
        if not names or names - toolbox.callees.keys():
            raise invalid("tool_choice", "must name function or custom tools that `tools` lists.")
        if choice.type != "allowed_tools":
            return toolbox.functions, NamedTool(*names)
        return [tool for tool in toolbox.functions if tool["function"]["name"] in names], choice.mode or "auto"

    def _constraint(self) -> Constraint | None:
        form = self.text.format
        if form is None or form.type == "text":
            return None
        if form.type == "json_schema" and form.schema is None:
            raise invalid("text.format.schema", "is required.", "missing_required_parameter")
        return Constraint("text.format.schema", form.schema if form.type == "json_schema" else {"type": "object"})
