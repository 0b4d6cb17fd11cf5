"""The pictures in a prompt, and what a model's processor makes of them."""

from collections.abc import Iterable

from msgspec import Struct

Size = tuple[int, int]  # width and height


class PromptPicture(Struct, frozen=True, omit_defaults=True):
    """It spans the prompt from the first to the last of its *slots*: the tokens whose embeddings the tower gives.

    All slots have one token id. A processor may put other tokens between them, such as the names of tiles.
    """

    digest: bytes  # of the file, the size and the processor
    start: int
    end: int
    size: Size  # to which the upright picture is scaled before the processor gets it
    shift: int = 0  # of the positions of later tokens: in three dimensions, a picture takes fewer than it has tokens
    file: bytes = b""  # left out for a task that encodes nothing


def tokens_of(pictures: Iterable[PromptPicture]) -> int:
    """The unit in which encoding is counted."""
    return sum(picture.end - picture.start for picture in pictures)


class Expansion(Struct, frozen=True):
    """What the processor writes in place of the template's placeholder. It depends only on the picture's size."""

    text: str
    length: int  # in tokens, from its first slot to its last
    shift: int


class PictureFormat(Struct, frozen=True):
    """How a model's prompts hold pictures. The card has none of this, since released routers hash it."""

    placeholder: str  # the chat template writes it once for each picture
    slot: int  # a token id
    chat_template: str | None = None  # the processor's, which may differ from the tokenizer's on the card
