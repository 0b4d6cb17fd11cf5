"""Describes a text checkpoint for the router, from its config files or its GGUF metadata."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from adapter.card import TextCard
from node.settings import ModelSettings, StartupError
from node.text.models.model import Model
from node.text.tokenizer import Vocabulary, read_vocabulary
from node.weights.config_files import Json, as_struct, read_json, read_text, text_config
from node.weights.formats.choice import read_config
from node.weights.formats.gguf.names import is_gguf
from node.weights.sentence_modules import read_modules

_GGUF_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_p", "top_k", "min_p")
}


class _Generation(Struct):
    """What Baton takes from generation_config.json."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class _NamedTemplate(Struct):
    name: str
    template: str


class _Description(NamedTuple):
    vocabulary: Vocabulary
    generation: _Generation
    chat_template: str | None
    pools_last_token: bool


def read_card(path: Path, config: Json, settings: ModelSettings, model: Model) -> TextCard:
    length = _served_length(settings, model.context_length)
    vocabulary, generation, template, embeds = _describe(path, config, settings, model.has_head)
    ends = generation.eos_token_id
    # Chat checkpoints often name their end of turn in the tokenizer alone.
    stop_tokens = dict.fromkeys([*(ends if isinstance(ends, list) else [ends]), vocabulary.end_token])
    defaults = msgspec.structs.asdict(generation) | {"eos_token_id": None}
    return TextCard(
        context_length=length,
        vocab_size=model.vocab_size,
        tokenizer=vocabulary.tokenizer,
        chat_template=template,
        special_tokens=vocabulary.special_tokens,
        stop_tokens=[token for token in stop_tokens if token is not None and 0 <= token < model.vocab_size],
        sampling_defaults={name: max(value, 0) for name, value in defaults.items() if value is not None},
        embedding_size=model.hidden_size if embeds else 0,
        generates=model.has_head,
        chat=settings.chat,
    )


def check_card(path: Path, config: Json, settings: ModelSettings, context_length: int) -> None:
    """Raises what `read_card` would, as far as that can be told without the weights."""
    _served_length(settings, context_length)
    trunk_only = any(name.endswith("Model") and "LMHead" not in name for name in config.get("architectures") or ())
    _describe(path, config, settings, has_head=not trunk_only)


def read_tokenizer(path: Path, settings: ModelSettings) -> str:
    """The text of tokenizer.json, as the card would have it."""
    return _describe(path, read_config(path), settings, has_head=True).vocabulary.tokenizer


def _served_length(settings: ModelSettings, own: int) -> int:
    length = own if settings.max_model_len is None else settings.max_model_len
    if not 2 <= length <= own:
        raise StartupError(f"--max-model-len is {length}, but must be from 2 to {own}, the model's own.")
    return length


def _describe(path: Path, config: Json, settings: ModelSettings, has_head: bool) -> _Description:
    description = (_from_gguf if is_gguf(path) else _from_folder)(path, config, settings)
    if not (has_head or description.pools_last_token):
        raise StartupError(
            f"{path} has no output head, and its modules.json asks for more than last-token pooling. "
            "Baton gives only the last token's embedding of a decoder."
        )
    return description


def _from_folder(folder: Path, config: Json, settings: ModelSettings) -> _Description:
    options = read_json(folder / "tokenizer_config.json", optional=True)
    return _Description(
        read_vocabulary(folder, config, options, settings.trust_remote_code),
        _read_generation(folder, config),
        settings.chat_template or _chat_template(folder, options),
        _pools_last_token(folder),
    )


def _from_gguf(path: Path, config: Json, settings: ModelSettings) -> _Description:
    from gguf import PoolingType  # slow to import

    from node.text.gguf_tokenizer import read_gguf_vocabulary
    from node.weights.formats.gguf.header import read_header

    header = read_header(path)
    vocabulary, ends = read_gguf_vocabulary(header, config["vocab_size"])
    sampling = {name: header.get(f"general.sampling.{key}", float) for name, key in _GGUF_SAMPLING.items()}
    # Rounding makes a float32's 0.699999988 the 0.7 that it was written as.
    values = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    try:
        generation = msgspec.convert(values | {"eos_token_id": ends}, _Generation, strict=False)
    except msgspec.ValidationError as error:
        raise header.damage(f"its general.sampling is bad: {error}") from None
    template = _by_tools(*(header.get(f"tokenizer.chat_template{name}", str) for name in ("", ".tool_use")))
    pooling = header.get(f"{header.need('general.architecture', str)}.pooling_type", int)
    last = pooling in (None, PoolingType.NONE, PoolingType.LAST)
    return _Description(vocabulary, generation, settings.chat_template or template, last)


def _read_generation(folder: Path, config: Json) -> _Generation:
    path = folder / "generation_config.json"
    values = read_json(path) if path.exists() else config  # older checkpoints keep these in config.json
    ends = (each.get("eos_token_id") for each in (values, config, text_config(config)))
    values = values | {"eos_token_id": next((end for end in ends if end is not None), None)}
    return as_struct(values, _Generation, path if path.exists() else folder / "config.json")


def _chat_template(folder: Path, options: Json) -> str | None:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    templates = {name: read_text(path) for name, path in files.items() if path.exists()}
    if not templates:
        path = folder / "tokenizer_config.json"
        if options.get("chat_template") is None:  # a multimodal checkpoint may have only its processor's
            options = read_json(path := folder / "chat_template.json", optional=True)
        try:
            given = msgspec.convert(options.get("chat_template"), str | list[_NamedTemplate] | dict[str, str] | None)
        except msgspec.ValidationError as error:
            raise StartupError(f"{path} has a bad chat_template: {error}.") from error
        if given is None or isinstance(given, str):
            return given
        templates = given if isinstance(given, dict) else {entry.name: entry.template for entry in given}
    return _by_tools(templates.get("default"), templates.get("tool_use"))


def _by_tools(default: str | None, tool_use: str | None) -> str | None:
    """One template that serves requests with and without tools."""
    if default is None or tool_use is None:
        return default
    # Jinja drops a template's last newline, and `+` keeps it from trimming anything else around these tags.
    with_tools, without = (template.removesuffix("\n") for template in (tool_use, default))
    return "{% if tools +%}" + with_tools + "{%+ else +%}" + without + "{%+ endif %}"


def _pools_last_token(folder: Path) -> bool:
    """False if the checkpoint's sentence-transformers files ask for an embedding that Baton does not compute."""
    modules = read_modules(folder)
    last = all(module.pooling_modes in ([], ["lasttoken"]) for module in modules if module.kind == "Pooling")
    return last and {module.kind for module in modules} <= {"Transformer", "Pooling", "Normalize"}
