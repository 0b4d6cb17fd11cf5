"""Model cards for the API's tests. The templates are small ones with each family's markers."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from adapter.card import ImageCard, TextCard, VideoCard

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2

HERMES_TEMPLATE = """\
{% if tools %}
<|im_start|>system
Call these between <tool_call> tags:
{% for tool in tools %}
    {{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
    {% if message.content == 'skip' %}{% continue %}{% endif %}
<|im_start|>{{ message.role }}
{% generation %}{{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson(indent=1) }}</tool_call>
    {% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif prefill_thought %}<think>{% endif %}
{% endif %}"""

LLAMA_TEMPLATE = """\
{{ tools | tojson }}{% for message in messages %}
<|start_header_id|>{{ 'ipython' if message.role == 'tool' else message.role }}:
{{ message.content -}}
{% if message.tool_calls | length > 1 %}{{ raise_exception('one call in a turn') }}{% endif %}
{% for call in message.tool_calls %}
{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson -}}
{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant:
{% endif %}"""

ANIMATOR = ImageCard(
    width=64,
    height=48,
    steps=4,
    size_multiple=16,
    pixels_per_token=256,
    options=["negative_prompt", "guidance_scale", "image"],
    video=VideoCard(frames=17, fps=16, frame_step=4),
)
PAINTER = ImageCard(
    width=64,
    height=48,
    steps=4,
    size_multiple=8,
    pixels_per_token=64,
    max_steps=50,
    options=["negative_prompt", "guidance_scale", "image", "mask", "strength", "previews"],
)


@cache
def smol() -> TextCard:
    config = json.loads(Path(hf_hub_download(SMOL, "tokenizer_config.json")).read_text())
    return TextCard(
        context_length=8192,
        vocab_size=49152,
        tokenizer=Path(hf_hub_download(SMOL, "tokenizer.json")).read_text(),
        chat_template=config["chat_template"],
        special_tokens={name: config[name] for name in ("bos_token", "eos_token")},
        stop_tokens=[EOS],
        embedding_size=4,
    )


@cache
def hermes() -> TextCard:
    """As in Qwen3, each tag is one added token."""
    tokenizer = Tokenizer.from_str(smol().tokenizer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return replace(
        smol(),
        tokenizer=tokenizer.to_str(),
        vocab_size=49200,
        chat_template=HERMES_TEMPLATE,
        sampling_defaults={"temperature": 0.6, "top_k": 20.0},
    )


@cache
def llama() -> TextCard:
    tokenizer = Tokenizer.from_str(smol().tokenizer)
    tokenizer.add_special_tokens(["<|python_tag|>"])
    return replace(smol(), tokenizer=tokenizer.to_str(), vocab_size=49200, chat_template=LLAMA_TEMPLATE)


@cache
def sentencepiece() -> TextCard:
    """Built like Llama 2's: a word starts with U+2581, and what has no token is spelled in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(piece, special=True) for piece in pieces[:3]])
    template = "{{ bos_token }}{{ messages[0].content }}"
    return TextCard(512, len(pieces), tokenizer.to_str(), template, {"bos_token": "<s>"}, [EOS])


@cache
def _tokenizer(source: str) -> Tokenizer:
    return Tokenizer.from_str(source)


def ids(text: str, card: TextCard | None = None) -> list[int]:
    return _tokenizer((card or smol()).tokenizer).encode(text, add_special_tokens=False).ids
