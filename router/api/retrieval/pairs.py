"""Scores pairs of texts: by a cross-encoder, or else as the cosine of their embeddings."""

import math
from abc import abstractmethod
from operator import mul
from typing import NamedTuple

from adapter.card import EncoderCard
from adapter.work import TextWork
from router import limits
from router.api.backend import Backend
from router.api.client import Client
from router.api.retrieval.inputs import Inputs, RetrievalBody
from router.api.retrieval.vectors import Vectors, compute, embedding_size
from router.errors import invalid
from router.generate.text_model import TextModel


class Pairs(NamedTuple):
    texts: list[tuple[str, str]]  # each a query and a document
    params: tuple[str, str]  # the fields that they came from


class PairsBody(RetrievalBody, kw_only=True):
    use_activation: bool = True  # the one that the checkpoint names

    @abstractmethod
    def pairs(self, inputs: Inputs) -> Pairs: ...


class Scored(NamedTuple):
    model: str
    scores: list[float]
    vectors: Vectors


async def score_pairs(backend: Backend, client: Client, id: str, body: PairsBody) -> Scored:
    model = backend.find(client, body.model, "text")
    backend.check_room(client, model, body.priority)
    text_model = await backend.text_model(model)
    works, places = await backend.pool_for(client).admit(client, _works, body, text_model, model.max_tokens)
    vectors = await compute(backend.gateway, client, id, model, works, body.priority)
    if isinstance(encoder := text_model.card.encoder, EncoderCard) and encoder.scores:
        squashed = encoder.sigmoid and body.use_activation
        scores = [_sigmoid(logit) if squashed else logit for (logit,) in vectors.values]
    else:
        scores = await backend.pool_for(client).run(client, _cosines, vectors.values, places)
    return Scored(model.name, scores, vectors)


def check_count(count: int, param: str) -> None:
    if count > limits.SEQUENCES:
        raise invalid(param, f"has {count} entries, and the limit is {limits.SEQUENCES}. Send several requests.")


def _works(body: PairsBody, model: TextModel, limit: int) -> tuple[list[TextWork], list[tuple[int, int]]]:
    """With an embedding model, it also gives the places of each pair's texts among the works."""
    inputs = Inputs(body, model, limit)
    pairs, params = body.pairs(inputs)
    if inputs.encoder and inputs.encoder.scores:
        return inputs.pairs(pairs, params[1]), []
    if not embedding_size(model.card):
        raise invalid("model", "gives neither scores nor embeddings. Serve a cross-encoder or an embedding model.")
    texts = {text: param for pair in pairs for text, param in zip(pair, params, strict=True)}
    places = {text: place for place, text in enumerate(texts)}
    return [inputs.text(*each) for each in texts.items()], [(places[first], places[second]) for first, second in pairs]


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x >= 0 else math.exp(x) / (1 + math.exp(x))  # neither form overflows on its side


def _cosines(vectors: list[list[float]], places: list[tuple[int, int]]) -> list[float]:
    lengths = [math.hypot(*vector) or 1.0 for vector in vectors]
    return [sum(map(mul, vectors[i], vectors[j])) / (lengths[i] * lengths[j]) for i, j in places]
