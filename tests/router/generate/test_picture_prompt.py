"""Where templates differ over pictures."""

import pytest
from msgspec import convert, structs

from adapter.vision import Expansion, PictureFormat
from router.errors import ApiError
from router.generate.conversation import Message, render
from router.generate.picture_prompt import PicturePrompt, ReadPicture
from router.generate.text_model import TextModel
from tests.router.api import cards

PICTURE = {"type": "image_url", "image_url": "data:,"}
ONLY_THE_USERS = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
    "{% for part in m.content %}{{ part.text or '<picture>' }}{% endfor %}{% endif %}{% endfor %}"
)


def rendered(*messages):
    pictures = [ReadPicture("", b"", b"", (1, 1), Expansion("", 1, 0))] * str(messages).count("data:,")
    prompt = PicturePrompt(PictureFormat("<picture>", 0, ONLY_THE_USERS), pictures)
    model = TextModel(structs.replace(cards.smol(), chat_template="the tokenizer's"))
    given = convert([{"role": role, "content": content} for role, content in messages], list[Message])
    return render(model, given, [], {}, add_generation_prompt=False, continued=False, pictures=prompt)


def test_a_tools_picture_goes_to_the_user_if_the_template_takes_none_from_tools():
    results = ("tool", [{"type": "text", "text": "one"}, PICTURE]), ("tool", [PICTURE])
    assert rendered(*results) == "[tool]one[tool][user]<picture><picture>"
    assert rendered(*results, ("user", "So?")) == "[tool]one[tool][user]<picture><picture>So?"
    assert rendered(results[0], ("assistant", "Ah")) == "[tool]one[user]<picture>[assistant]Ah"


def test_a_picture_that_the_template_drops_is_refused():
    with pytest.raises(ApiError, match="have 2 pictures, and the model's chat template prints 1"):
        rendered(("system", [PICTURE]), ("user", [PICTURE]))
