"""Flags for loading and running a checkpoint."""

from dataclasses import dataclass
from typing import Any

from msgspec import UNSET, DecodeError, UnsetType, json

from adapter.chat_settings import RESERVED_VARIABLES, ChatSettings
from baton.options.flags import flag
from node.settings import (
    DraftQuantization,
    Dtype,
    Kernels,
    KvCacheDtype,
    ModelImpl,
    ModelSettings,
    Quantization,
    ShardLayout,
    Speculate,
    StartupError,
    WindowCache,
)
from node.weights.paths import expanded
from router.generate.formats.known import CALL_FORMATS, REASONING_FORMATS, known_name

_MODEL = ModelSettings()


@dataclass
class ModelOptions:
    """Model"""

    revision: str | None = flag(None, "The branch, tag or commit on the hub.")
    served_model_name: str | None = flag(None, "The name that clients use. The default is MODEL.")
    model_version: str | None = flag(None, "A name for these weights, for a router's --traffic and for replies.")
    dtype: Dtype = flag(_MODEL.dtype, "The precision of the weights and the cache.", case_sensitive=False)
    quantization: Quantization | None = flag(
        None, "Quantize the 16-bit layers of a text model or a denoiser as they load.", case_sensitive=False
    )
    kv_cache_dtype: KvCacheDtype = flag(
        _MODEL.kv_cache_dtype, "fp8 halves a text model's cache and handoffs. auto is --dtype.", case_sensitive=False
    )
    kernels: Kernels = flag(
        _MODEL.kernels, "Force a set of kernels. torch also compiles nothing.", case_sensitive=False
    )
    model_impl: ModelImpl = flag(_MODEL.model_impl, "Whose definition of a text model runs.", case_sensitive=False)
    shard_layout: ShardLayout = flag(
        _MODEL.shard_layout,
        "own gives a --tp rank the cache layout that it had in older releases, which pairs only with an equal --tp.",
        case_sensitive=False,
    )
    window_cache: WindowCache = flag(
        _MODEL.window_cache, "Whether a sliding-window layer keeps its window, or every token.", case_sensitive=False
    )
    speculate: Speculate = flag(
        _MODEL.speculate,
        "What proposes tokens for a step to verify. auto is --draft-model, else the checkpoint's MTP head, else ngram.",
        case_sensitive=False,
    )
    draft_model: str | None = flag(None, "A small model with MODEL's tokenizer, or an EAGLE-3 head for MODEL.")
    draft_quantization: DraftQuantization = flag(
        _MODEL.draft_quantization,
        "Quantize a 16-bit --draft-model as it loads, which changes no token. auto is int8 on a CPU.",
        case_sensitive=False,
    )
    max_model_len: int | None = flag(None, "Limit the context to this many tokens.", min=2)
    chat_template: str | None = flag(None, "A Jinja chat template, or the file that holds one.")
    default_chat_template_kwargs: str | None = flag(
        None, "A JSON object of variables for the chat template, which a request's own override."
    )
    tool_call_parser: str | None = flag(None, "The format of tool calls. The default is read from the chat template.")
    reasoning_parser: str | None = flag(None, "The format of reasoning. The default is read from the chat template.")
    strict_schemas: bool = flag(False, "Refuse a schema with a keyword that can't be enforced, such as uniqueItems.")
    language_model_only: bool = flag(False, "Serve a vision model for text alone, and leave its tower unread.")
    mm_processor_kwargs: str | None = flag(None, "A JSON object of options for a vision model's image processor.")
    picture_cache_mib: int = flag(
        _MODEL.picture_cache_bytes >> 20, "Each rank's main memory for the embeddings of pictures.", min=0
    )
    trust_remote_code: bool = flag(False, "Run Python code that comes with the checkpoint.")
    kv_blocks: int | None = flag(None, "Blocks in each rank's cache. The default fits the memory.", min=1)
    commit_cache: bool = flag(False, "Take all the cache's memory at start-up, so that no request waits for it.")
    enforce_eager: bool = flag(False, "Launch each GPU step's kernels one by one, with no CUDA graphs.")
    block_size: int = flag(_MODEL.block_size, "Tokens in a block: 16, 32, 64 and so on.", min=16, max=1024)
    max_batch: int | None = flag(None, "Requests that a rank runs at once. The default suits the device.", min=1)
    max_batch_tokens: int | None = flag(None, "Tokens in one text step. The default suits the device.", min=1)

    def settings(self) -> ModelSettings:
        if self.block_size.bit_count() != 1:
            raise StartupError(f"--block-size must be a power of two, not {self.block_size}.")
        template = self.chat_template
        if template is not None and "{{" not in template and "{%" not in template:
            try:
                template = expanded(template).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from None
        return ModelSettings(
            dtype=self.dtype,
            quantization=self.quantization,
            kv_cache_dtype=self.kv_cache_dtype,
            kernels=self.kernels,
            model_impl=self.model_impl,
            shard_layout=self.shard_layout,
            window_cache=self.window_cache,
            kv_blocks=self.kv_blocks,
            commit_cache=self.commit_cache,
            enforce_eager=self.enforce_eager,
            block_size=self.block_size,
            max_model_len=self.max_model_len,
            chat_template=template,
            chat=self._chat(),
            trust_remote_code=self.trust_remote_code,
            speculate=self.speculate,
            draft_model=self._draft_model(),
            draft_quantization=self.draft_quantization,
            pictures=not self.language_model_only,
            processor=_json_object("--mm-processor-kwargs", self.mm_processor_kwargs, '{"max_pixels": 1003520}'),
            picture_cache_bytes=self.picture_cache_mib << 20,
        )

    def _draft_model(self) -> str | None:
        """`--speculate off` overrides one, so that a single variable turns speculation off in any deployment."""
        source = (self.draft_model or "").strip()
        if self.speculate in ("draft", "eagle") and not source:
            what = "a small model with the same tokenizer" if self.speculate == "draft" else "an EAGLE-3 head"
            raise StartupError(f"--speculate {self.speculate} needs --draft-model, which names {what}.")
        if self.speculate in ("ngram", "mtp") and source:
            raise StartupError(f"--speculate {self.speculate} does not use --draft-model {source}. Leave one out.")
        return source if source and self.speculate != "off" else None

    def _chat(self) -> ChatSettings | UnsetType:
        chat = ChatSettings(
            _format_name("--tool-call-parser", self.tool_call_parser, CALL_FORMATS),
            _format_name("--reasoning-parser", self.reasoning_parser, REASONING_FORMATS),
            _template_variables(self.default_chat_template_kwargs),
            self.strict_schemas,
        )
        return UNSET if chat == ChatSettings() else chat


def _format_name(option: str, name: str | None, formats: dict[str, Any]) -> str | None:
    if not name or name == "auto":
        return None
    try:
        return known_name(formats, name)
    except LookupError as error:
        raise StartupError(f"{option} {error}. Leave it out to read the format from the chat template.") from None


def _json_object(option: str, text: str | None, example: str) -> dict[str, Any]:
    try:
        return json.decode(text or "{}", type=dict[str, Any])
    except DecodeError as error:
        raise StartupError(f"{option} must be a JSON object, such as '{example}': {error}") from None


def _template_variables(text: str | None) -> dict[str, Any]:
    variables = _json_object("--default-chat-template-kwargs", text, '{"enable_thinking": false}')
    if clash := sorted(RESERVED_VARIABLES & variables.keys()):
        raise StartupError(f"--default-chat-template-kwargs can't set {clash[0]!r}, which each request gives.")
    return dict(sorted(variables.items()))  # ranks pair only if their cards are equal byte for byte
