"""Each vision family gives transformers' tokens, from the router's prompt through a rank's own scheduler."""

import asyncio

import msgspec
import pytest

from adapter.roles import Role
from adapter.work import Sampling, TextWork
from node.process.messages import Boot
from node.rank.boot.vision import load_pictures
from node.settings import ModelSettings, RankSettings, WorkerSpec
from node.text.speculation.ngrams import NgramProposer
from router.api.client import Client
from router.api.pictures.reader import PictureReader
from router.api.thread_pools import BoundedPool
from router.generate.chat_prompt import Chat, ChatPrompt
from router.generate.conversation import Message
from router.generate.text_model import TextModel
from router.request import Model, Origin
from tests.node.text.driver import make_runner
from tests.node.text.loop import ids, serve
from tests.node.text.vision.checkpoints import FAMILIES, Reference, chat, picture, save_vision_model

CAT, DOG, TALL = picture(1), picture(2), picture(3, (90, 210))
STORY = "Here is a text that is longer than a window, and than a block. "
CONVERSATIONS = [
    [[CAT, "What is this?"]],
    [[DOG, "What is this?"]],  # the same tokens
    [[STORY, CAT, " and ", TALL, STORY], ["A cat."], [DOG, CAT, "And these?"]],
    [[STORY]],
    [[CAT, "Why?"]],  # its hit ends inside the picture
]


def boot_for(folder, role=Role.MIXED, **settings):
    rank = RankSettings(model=ModelSettings(**settings))
    return Boot(
        rank_id="r",
        model_name="tiny",
        folder=str(folder),
        spec=WorkerSpec(role=role),
        settings=rank,
        host="",
        sibling_ports=[],
    )


def vision_runner(folder, **settings):
    runner = make_runner(folder, kv_blocks=256, **settings)
    runner.pictures = load_pictures(boot_for(folder, Role.ENCODE, **settings))
    return runner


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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_answers_as_transformers_does(tmp_path, family):
    reference = Reference(tmp_path, save_vision_model(tmp_path, family, max_position_embeddings=1024))
    runner = vision_runner(tmp_path, max_batch_tokens=80)
    works = [work_for(runner, turns) for turns in CONVERSATIONS]
    expected = [reference.answer(*turns) for turns in CONVERSATIONS]
    assert [work.prompt for work in works] == [prompt for prompt, _, _ in expected]
    assert expected[0][2] != pytest.approx(expected[1][2], abs=1e-2), "the picture makes no difference"

    answers = serve(runner, *works, slots=3, step_tokens=80)
    assert ids(answers) == [tokens for _, tokens, _ in expected]
    for answer, (_, _, logprobs) in zip(answers, expected, strict=True):
        assert [token.score.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=1e-3)

    # Other chunks, proposals, and a recovery from the third token change no bit.
    runner.proposer = NgramProposer()
    resumed = [msgspec.structs.replace(work, output=each.ids[:3]) for work, each in zip(works, answers, strict=True)]
    again = serve(runner, *resumed, step_tokens=71 if "gemma" in family else 13)
    assert [each.tokens for each in again] == [each.tokens[3:] for each in answers]
