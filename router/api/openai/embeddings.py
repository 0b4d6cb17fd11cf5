"""/v1/embeddings."""

import base64
import math
import struct
from typing import Literal

import orjson
from aiohttp import web

from adapter.card import EncoderCard, TextCard
from adapter.work import Positive, TextWork
from router.api.backend import BACKEND
from router.api.body import json_reply, read_body
from router.api.client import client_of
from router.api.openapi import takes
from router.api.retrieval.inputs import Inputs, RetrievalBody
from router.api.retrieval.vectors import compute, embedding_size
from router.errors import invalid
from router.generate.text_model import Prompts, TextModel, split_prompts
from router.ids import new_id


class EmbeddingBody(RetrievalBody, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    normalize: bool | None = None  # None does as the checkpoint says
    add_special_tokens: bool = True


@takes(EmbeddingBody)
async def embed(http: web.Request) -> web.Response:
    backend = http.app[BACKEND]
    body, client, id = await read_body(http, EmbeddingBody), client_of(http), f"embd-{new_id()}"
    model = backend.find(client, body.model, "text")
    backend.check_room(client, model, body.priority)
    text_model = await backend.text_model(model)
    works = await backend.pool_for(client).admit(client, _works, body, text_model, model.max_tokens)
    vectors = await compute(backend.gateway, client, id, model, works, body.priority)

    pool = backend.text_pool if len(works) <= 32 else backend.long_text_pool
    data = await pool.run(client, _data, body, vectors.values, body.normalize or _normalizes(text_model.card))
    reply = {"id": id, "object": "list", "model": model.name, "data": data, "usage": vectors.usage}
    return json_reply(reply, vectors.headers)


def _normalizes(card: TextCard) -> bool:
    return not isinstance(card.encoder, EncoderCard) or card.encoder.normalizes


def _works(body: EmbeddingBody, model: TextModel, limit: int) -> list[TextWork]:
    inputs = Inputs(body, model, limit)
    if not (size := embedding_size(model.card)):
        advice = "It is a cross-encoder: use /v1/rerank" if inputs.encoder else "Serve an embedding model"
        raise invalid("model", f"gives no embeddings. {advice}.")
    if (body.dimensions or 0) > size:
        raise invalid("dimensions", f"is {body.dimensions}, but this model's embeddings have {size}.")
    if body.normalize is False and _normalizes(model.card):
        raise invalid("normalize", "can't be false: this model's embeddings always have unit length.")
    return [inputs.text(each, "input", special=body.add_special_tokens) for each in split_prompts(body.input, "input")]


def _data(body: EmbeddingBody, vectors: list[list[float]], normalize: bool) -> list[orjson.Fragment]:
    data = []
    for index, vector in enumerate(vectors):
        kept = vector[: body.dimensions]
        length = (math.hypot(*kept) or 1.0) if normalize else 1.0
        packed = struct.pack(f"<{len(kept)}f", *(value / length for value in kept))
        if body.encoding_format == "base64":
            embedding: object = base64.b64encode(packed).decode()
        else:
            embedding = struct.unpack(f"<{len(kept)}f", packed)  # so that the two formats agree exactly
        data.append(orjson.Fragment(orjson.dumps({"object": "embedding", "index": index, "embedding": embedding})))
    return data
