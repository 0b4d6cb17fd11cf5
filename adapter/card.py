"""How a rank describes its model, so that a router needs no model files."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from adapter.chat_settings import ChatSettings


class EncoderCard(Struct, frozen=True, omit_defaults=True):
    """Of a BERT-like model. A router cuts each text to the card's `context_length`."""

    size: int  # of the `Embedding` that a rank gives
    normalizes: bool = False  # that has unit length
    scores: bool = False  # it is a cross-encoder: it takes a pair of texts, and its one value is their score
    sigmoid: bool = False  # the checkpoint wants that score put through a sigmoid
    prompt: str = ""  # goes before every text, or before the first of a pair
    cuts_left: bool = False  # a text that is too long loses its start, and not its end


class TextCard(Struct, frozen=True, tag="text"):
    context_length: int
    vocab_size: int  # token ids below this are valid
    tokenizer: str  # in the format of tokenizer.json
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # the template's variables: bos_token, eos_token, ...
    stop_tokens: list[int] = []
    sampling_defaults: dict[str, float] = {}  # from generation_config.json, under the names of `Sampling`
    embedding_size: int = 0
    generates: bool = True  # an embedding checkpoint may have no output head
    # A field that is unset is not encoded, so a card that needs none of these keeps the id that older releases give it.
    chat: ChatSettings | UnsetType = UNSET
    encoder: EncoderCard | UnsetType = UNSET


class VideoCard(Struct, frozen=True):
    frames: int  # the defaults
    fps: float
    frame_step: int  # a video has one frame, and then any multiple of this many: those that one latent frame stands for


class ImageCard(Struct, frozen=True, tag="image"):
    """Of a diffusion model. It makes videos if it has `video`, and otherwise images."""

    width: int  # the defaults
    height: int
    steps: int
    size_multiple: int  # of width and height
    pixels_per_token: int  # pixels that one latent token stands for
    max_steps: int = 1000  # the most that the sampler can take
    options: list[str] = []  # which optional fields of `ImageWork` it honours, such as "negative_prompt" or "mask"
    video: VideoCard | UnsetType = UNSET
    needs_image: bool | UnsetType = UNSET  # it can't start from a prompt alone

    def tokens(self, width: int, height: int, frames: int | None = None) -> int:
        latent_frames = (frames - 1) // self.video.frame_step + 1 if frames and self.video else 1
        return max(1, width * height // self.pixels_per_token) * latent_frames


Card = TextCard | ImageCard
Kind = Literal["text", "image", "video"]


def kind_of(card: Card) -> Kind:
    return "text" if isinstance(card, TextCard) else "video" if card.video else "image"
