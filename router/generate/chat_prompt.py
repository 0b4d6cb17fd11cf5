"""A conversation's prompt, and how the reply to it is to be constrained and read."""

import re
from typing import Any, Literal

from msgspec import Struct

from router.errors import ApiError, invalid
from router.generate.calling import Calling
from router.generate.chat_format import ChatFormat
from router.generate.constraint import Constraint
from router.generate.conversation import Message, Tools, final_text, functions_of, render
from router.generate.formats.format import NAME, SLOTS, Thinking
from router.generate.formats.known import LLAMA_JSON
from router.generate.grammar import CheckedGrammar, chat_grammar, completion_grammar
from router.generate.grammar_check import GrammarCheck
from router.generate.parsing.output_parser import OutputParser
from router.generate.picture_prompt import PicturePrompt
from router.generate.text_model import TextModel

_THINKING_SWITCH = re.compile(r"reasoning_effort|enable_thinking|\b(if|not) thinking\b")


class NamedTool(Struct, frozen=True):
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


class Chat(Struct, kw_only=True):
    """What a chat template is given. Messages and tools have the shapes that templates know."""

    messages: list[Message]
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking: bool | None = None  # a wish, which a model that has no such switch ignores
    variables: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ReasoningTags(Struct, frozen=True):
    start: str
    end: str
    is_open: bool  # the prompt ends inside the reasoning


class ChatPrompt:
    """Making one blocks, so do it in a thread pool."""

    def __init__(self, model: TextModel, chat: Chat, pictures: PicturePrompt | None = None) -> None:
        self._model, self._format = model, model.chat_format
        self._calling = _calling(chat, model)
        variables = _switch(chat.thinking) | _effort(chat.reasoning_effort, model) | chat.variables
        self.text = render(
            model,
            chat.messages,
            chat.tools,
            variables,
            add_generation_prompt=chat.add_generation_prompt,
            continued=chat.continue_final_message,
            pictures=pictures,
        )
        self._continued = final_text(chat.messages) if chat.continue_final_message else None
        self._thinking = self._format.thinking(self.text, self._continued)

    @property
    def reasoning(self) -> ReasoningTags | None:
        """None if the reply has no reasoning."""
        form, thinking = self._format.reasoning, self._thinking
        if form is None or thinking is Thinking.NO:
            return None
        return ReasoningTags(form.start, form.end, is_open=thinking is not Thinking.MAYBE)

    @property
    def markers(self) -> set[int]:
        """The added tokens that the parser must see, even if they are special."""
        return self._format.markers(calls=self._calling is not None, reasoning=self._has_sections)

    @property
    def _has_sections(self) -> bool:
        form = self._format.reasoning
        return form is not None and (self._thinking is not Thinking.NO or bool(form.answer_tags))

    def parser(self, seed: str, *, whole: bool) -> OutputParser | None:
        """None if all of the reply is text. Calls' ids follow from `seed`, so that a replay gives the same ones.

        With `whole`, nothing is streamed, so a call is held back until it is known to be sound.
        """
        if self._calling is None and not self._has_sections:
            return None
        return OutputParser(self._format.reasoning, self._thinking, self._calling, seed, whole=whole)

    def is_constrained(self, answer: Constraint | None) -> bool:
        return bool(answer or (self._calling and self._calling.is_constrained))

    def grammar(self, check: GrammarCheck, answer: Constraint | None) -> CheckedGrammar:
        """Blocks. Only for a reply that `is_constrained`."""
        prefix, calling = self._answer_so_far(), self._calling
        if answer and prefix is not None and (not calling or (prefix and not calling.required)):
            return completion_grammar(check, self._model, answer, prefix)
        return chat_grammar(check, self._model, answer, self._calling, self._thinking)

    def _answer_so_far(self) -> str | None:
        """As the prompt has it. None unless the prompt ends inside the answer."""
        if self._continued is None or self._thinking is not Thinking.NO:
            return None
        form = self._format.reasoning
        answer = (self._continued.rpartition(form.end)[2] if form else self._continued).lstrip()
        return answer if self.text.endswith(answer) else answer.rstrip()


def _switch(thinking: bool | None) -> dict[str, Any]:
    """Templates know it by one name or the other."""
    return {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}


def _effort(effort: str | None, model: TextModel) -> dict[str, Any]:
    if effort is None or (effort == "none" and model.chat_format.reasoning is None):
        return {}
    if not _THINKING_SWITCH.search(model.card.chat_template or ""):
        raise invalid("reasoning_effort", "has no effect on this model. Leave it out.", "unsupported_parameter")
    return {"reasoning_effort": effort} | _switch(effort != "none")


def _calling(chat: Chat, model: TextModel) -> Calling | None:
    functions, choice = functions_of(chat.tools), chat.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.name]
    if not functions:
        raise invalid("tool_choice", "asks for a function that `tools` does not list.")
    form = model.chat_format.calls
    if choice == "auto" and model.card.chat_template and not (form and model.chat_format.prints_tools):
        raise _refusal_of_tools(model.chat_format)
    for function in functions if form and NAME in form.head else ():
        if not re.fullmatch(SLOTS[NAME], function.name):
            problem = f"has the name {function.name!r}, which this model can't write. Use letters, digits, _ and -."
            raise invalid("tools", problem)
    # A model with no tool-call format can still be made to write one call, as bare JSON.
    parallel = chat.parallel_tool_calls and form is not None and not isinstance(choice, NamedTool)
    return Calling(form or LLAMA_JSON, functions, required=choice != "auto", parallel=parallel)


def _refusal_of_tools(form: ChatFormat) -> ApiError:
    if not form.prints_tools:
        cause, flag = "never prints them, so it would not see them", "a --chat-template that prints `tools`"
    elif not form.takes_calls:
        cause, flag = "fails on a message that has a call", "a --chat-template that can print `tool_calls`"
    else:
        cause, flag = "shows no format of calls that Baton can read", "--tool-call-parser or --chat-template"
    problem = (
        f"can't be left to this model: its chat template {cause}. "
        f"Start the node with {flag}, or force a call with `tool_choice`."
    )
    return invalid("tools", problem, "unsupported_parameter")
