"""Two versions of a toy model, behind a real router."""

from contextlib import closing

import pytest
from msgspec import structs

from baton.options import lists
from node.settings import StartupError
from tests.router.observe.toy_ranks import CHAT, ToyRanks

MESSAGES = [{"role": "user", "content": "w1"}]


def test_each_version_renders_with_its_own_template_and_replies_say_which_answered():
    wordy = structs.replace(CHAT, chat_template=f"w2 w3 {CHAT.chat_template}")
    with closing(ToyRanks()) as toys:
        ranks = toys.add("chat", CHAT, "mixed", "mixed") + toys.add("chat", wordy, "mixed", weights=1, version="v2")
        twins = toys.add("twin", CHAT, "mixed") + toys.add("twin", CHAT, "mixed", weights=1, version="v2")
        with toys.router(ranks + twins, "--traffic", "v2 = 50%", "--recovery-timeout", 0) as router:
            create = router.started().until_ranks(5).client().chat.completions.create
            replies = [create(model="chat", messages=MESSAGES, max_tokens=1) for _ in range(40)]
            prompts = {(reply.system_fingerprint.endswith("-v2"), reply.usage.prompt_tokens) for reply in replies}
            assert prompts == {(False, 1), (True, 3)}
            assert len({reply.system_fingerprint for reply in replies}) == 2

            def versions_of(key):
                turns = (create(model="chat", messages=MESSAGES, max_tokens=1, prompt_cache_key=key) for _ in range(4))
                return "".join({"new" if reply.system_fingerprint.endswith("-v2") else "old" for reply in turns})

            assert {versions_of(f"chat-{number}") for number in range(6)} == {"old", "new"}
            assert create(model="chat", messages=MESSAGES, max_tokens=1, prompt_cache_key=7).choices

            with toys.holding(*twins, after=2):
                stream = create(model="twin", messages=MESSAGES, max_tokens=6, stream=True)
                first = next(stream).system_fingerprint
                toys.kill(twins[first.endswith("-v2")])
            *_, last = stream
            assert last.choices[0].finish_reason == "length"
            assert last.system_fingerprint.endswith("-v2") != first.endswith("-v2")


@pytest.mark.parametrize("text", ["v2", "v2=101", "v2=-1", "v2=ten", "=5", "v2=1,v2=2", "v2=nan"])
def test_a_bad_share_is_named(text):
    with pytest.raises(StartupError, match="--traffic takes VERSION=PERCENT"):
        lists.percents([text])
