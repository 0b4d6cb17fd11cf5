"""OpenAI's routes that need no store, and those that vLLM puts beside them."""

from aiohttp import web

from router.api.image_links import FILES
from router.api.openai import chat, completions, embeddings, images, models, tokens

ROUTES = [
    web.post("/v1/completions", completions.complete),
    web.post("/v1/chat/completions", chat.complete),
    web.post("/v1/embeddings", embeddings.embed),
    web.post("/v1/images/generations", images.generate),
    web.post("/v1/images/edits", images.edit),
    web.get(FILES + "{key}", images.fetch),
    web.get("/v1/models", models.list_all),
    web.get("/v1/models/{name:.+}", models.retrieve),
    web.post("/tokenize", tokens.tokenize),
    web.post("/detokenize", tokens.detokenize),
    web.get("/tokenizer_info", tokens.tokenizer_info),
]
