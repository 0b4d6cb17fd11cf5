"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from typing import Annotated, Any, ClassVar

import orjson
from aiohttp import web
from msgspec import Meta

from router import limits
from router.api.backend import BACKEND
from router.api.body import Body, Unsupported, json_reply, read_body
from router.api.client import Client, client_of, origin_of
from router.api.openapi import takes
from router.errors import invalid
from router.generate.conversation import Messages, Tools, render
from router.generate.picture_prompt import PicturePrompt
from router.generate.text_model import TextModel
from router.generate.vocabulary import too_long
from router.tenants.quota import Quota


class TokenizeBody(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": ()}

    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], Meta(max_length=limits.TOKENIZE_TOKENS)]


@takes(TokenizeBody)
async def tokenize(http: web.Request) -> web.Response:
    backend = http.app[BACKEND]
    body, client = await read_body(http, TokenizeBody, pictures=True), client_of(http)
    model = backend.find(client, body.model, "text")
    text_model = await backend.text_model(model)
    pictures, pool = await backend.pictures.read(client, model, body.messages or []), backend.pool_for(client)
    return json_reply(await pool.admit(client, _tokenize, body, text_model, model.max_tokens, pictures))


@takes(DetokenizeBody)
async def detokenize(http: web.Request) -> web.Response:
    backend = http.app[BACKEND]
    body, client = await read_body(http, DetokenizeBody), client_of(http)
    text_model = await backend.text_model(backend.find(client, body.model, "text"))
    return json_reply(await backend.pool_for(client).admit(client, _detokenize, body.tokens, text_model))


async def tokenizer_info(http: web.Request) -> web.Response:
    """The fields of a tokenizer_config.json. lm-eval uses /tokenize only if it finds `eos_token` here."""
    backend, origin = http.app[BACKEND], origin_of(http)
    client = Client(origin, Quota(origin.tenant), body_bytes=0)  # a GET is not counted against the tenant's limits
    model = backend.find(client, http.query.get("model"), "text")
    text_model = await backend.text_model(model)
    card = text_model.card
    end = text_model.vocabulary.name(card.stop_tokens[0]) if card.stop_tokens else None
    tokens = {"bos_token": None, "eos_token": end, "pad_token": None, "unk_token": None} | card.special_tokens
    return json_reply(tokens | {"chat_template": card.chat_template, "model_max_length": model.max_tokens})


def _tokenize(body: TokenizeBody, model: TextModel, context: int, pictures: PicturePrompt | None) -> bytes:
    if body.messages is not None and body.prompt is None:
        param = "messages"
        text = render(
            model,
            body.messages,
            body.tools,
            body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continued=body.continue_final_message,
            pictures=pictures,
        )
    elif body.prompt is not None and body.messages is None:
        param, text = "prompt", body.prompt
    else:
        raise invalid("prompt", "or `messages` is required, and only one of them.")
    special = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    if pictures:
        ids, _ = pictures.tokenize(text, model.vocabulary, limit=limits.TOKENIZE_TOKENS, special=special)
    else:
        ids = model.vocabulary.encode(text, param, limit=limits.TOKENIZE_TOKENS, special=special)
    if len(ids) > limits.TOKENIZE_TOKENS:
        raise too_long(param, len(ids), limits.TOKENIZE_TOKENS)
    names = [model.vocabulary.name(id) for id in ids] if body.return_token_strs else None
    return orjson.dumps({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names})


def _detokenize(ids: list[int], model: TextModel) -> bytes:
    model.vocabulary.check(ids, "tokens")
    return orjson.dumps({"prompt": model.vocabulary.decode(ids)})
