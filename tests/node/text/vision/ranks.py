"""A vision model's runner and works, with no processes."""

import asyncio

import msgspec

from adapter.roles import Role
from adapter.work import Sampling, TextWork
from node.process.messages import Boot
from node.rank.boot.vision import load_pictures
from node.settings import ModelSettings, RankSettings, WorkerSpec
from router.api.client import Client
from router.api.pictures.reader import PictureReader
from router.api.thread_pools import BoundedPool
from router.generate.chat_prompt import Chat, ChatPrompt
from router.generate.conversation import Message
from router.generate.text_model import TextModel
from router.request import Model, Origin
from tests.node.text.driver import load_runner
from tests.node.text.vision.checkpoints import chat, picture

CAT, DOG, TALL = picture(1), picture(2), picture(3, (90, 210))
STORY = "Here is a text that is longer than a window, and than a block. "
CONVERSATIONS = [
    [[CAT, "What is this?"]],
    [[DOG, "What is this?"]],  # the same tokens
    [[STORY, CAT, " and ", TALL, STORY], ["A cat."], [DOG, CAT, "And these?"]],
    [[STORY]],
    [[CAT, "Why?"]],  # its hit ends inside the picture
]


def load_tower(folder, role=Role.ENCODE, device="cpu", **settings):
    rank, spec = RankSettings(model=ModelSettings(**settings)), WorkerSpec(role=role, device=device)
    names = {"rank_id": "test", "model_name": "tiny", "host": "", "sibling_ports": []}
    return load_pictures(Boot(folder=str(folder), spec=spec, settings=rank, **names))


def vision_runner(folder, device="cpu", **settings):
    pictures = load_tower(folder, device=device, **settings)
    settings = ModelSettings(**{"kv_blocks": 256, "speculate": "off"} | settings)
    return load_runner(folder, settings, device, 2**33, pictures=pictures)


def work_for(runner, turns, tokens=8):
    """As a router makes it."""

    class Gateway:
        async def expand_picture(self, model, size):
            return runner.pictures.tower.expand(size)

    messages, model = msgspec.convert(chat(*turns), list[Message]), TextModel(runner.card)
    reader = PictureReader(Gateway(), BoundedPool("test", 1, 8), ())
    served = Model("tiny", runner.card, "", 512, processor="tiny")
    pictures = asyncio.run(reader.read(Client(Origin(), None, 0), served, messages))
    text = ChatPrompt(model, Chat(messages=messages), pictures).text
    if pictures:
        prompt, placed = pictures.tokenize(text, model.vocabulary, limit=512, special=False)
    else:
        prompt, placed = model.vocabulary.encode(text, "", limit=512, special=False), []
    return TextWork(prompt, tokens, sampling=Sampling(logprobs=0), pictures=placed)
