"""/v1/chat/completions."""

from typing import Any, ClassVar, Literal

from aiohttp import web
from msgspec import Struct

from router.api.backend import BACKEND
from router.api.body import Unsupported, read_body
from router.api.chat_request import ChatRequest
from router.api.client import client_of
from router.api.openai.chat_writer import ChatWriter
from router.api.openai.structured_output import constraint_of
from router.api.openai.text_body import TextBody
from router.api.openai.writer import ReplyWriter
from router.api.openapi import takes
from router.errors import invalid
from router.generate.chat_prompt import Chat, NamedTool
from router.generate.conversation import Messages, Tools
from router.generate.options import TopLogprobs
from router.ids import new_id


class NamedChoice(Struct):
    function: NamedTool
    type: Literal["function"] | None = None


class ChatBody(TextBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = TextBody.unsupported | {
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"], []),
        "moderation": (),
        "separate_reasoning": (True,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Messages
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true.")
        chat = Chat(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice.function if isinstance(self.tool_choice, NamedChoice) else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            variables={"documents": self.documents} | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        logprobs = self.top_logprobs if self.logprobs else None
        return ChatRequest(self, chat, constraint_of(self), logprobs, self.add_special_tokens, self.prompt_logprobs)


@takes(ChatBody)
async def complete(http: web.Request) -> web.StreamResponse:
    body, id = await read_body(http, ChatBody, pictures=True), f"chatcmpl-{new_id()}"
    chat = await body.request().prepare(http.app[BACKEND], client_of(http), id)
    choices, kind = chat.generation.choices, "chat.completion.chunk" if body.stream else "chat.completion"
    writers = [ChatWriter(body, choice.work.prompt, chat.vocabulary, scored=body.logprobs) for choice in choices]
    return await ReplyWriter(id, kind, chat.model.name, body, chat.generation, writers).respond(http)
