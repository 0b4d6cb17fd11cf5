"""Small vision models of real architectures, each with its family's processor, and transformers' answers on them."""

import base64
import io
import json
import random
from unittest.mock import patch

import torch
import transformers
from PIL import Image

from node.weights.processor import load_processor
from tests.census.small_models import _model_class, _randomize, small_config
from tests.node.text.checkpoints import save_tokenizer

VOCABULARY = 280
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"},
    "written": "<|vision_start|><|image_pad|>;",
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    | {"size": {"shortest_edge": 1024, "longest_edge": 50_000}},
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
FAMILIES = {
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": {
        "tokens": _GEMMA_TOKENS,
        "written": "<boi>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 36},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 96, "width": 96}},
        "config": {"mm_tokens_per_image": 36},
        "vision": {"image_size": 96},
    },
    "gemma4": {
        "tokens": _GEMMA_TOKENS | {"boa_token": "<boa>", "eoa_token": "<eoa>"},
        "written": "<soft>",
        "processor": {"processor_class": "Gemma4Processor"},
        "images": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "written": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
        "images": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 196}, "patch_size": 14},
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "written": "<image>\n",
        "processor": {"processor_class": "LlavaProcessor", "patch_size": 14, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        "images": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 84}, "crop_size": 84},
        "vision": {"image_size": 84},
    },
}
# Like LLaVA's, it prints only contents that are lists.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ 'WRITTEN' }}{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def save_processor(folder, family):
    """Gives its tokenizer."""
    recipe = FAMILIES[family]
    save_tokenizer(folder, tokenizer_class="TokenizersBackend", chat_template=None, pad_token="<|endoftext|>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=recipe["tokens"])
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("WRITTEN", recipe["written"].replace("\n", "\\n")))
    (folder / "processor_config.json").write_text(json.dumps(recipe["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe["images"]))
    return tokenizer


def save_vision_model(folder, family, **text):
    """Gives the model. `text` overrides fields of its text config."""
    recipe, tokenizer = FAMILIES[family], save_processor(folder, family)
    per_layer = {"vocab_size_per_layer_input": VOCABULARY} if family == "gemma4" else {}
    config = small_config(family, vocab_size=VOCABULARY, **per_layer, **text)
    config.update({name: VOCABULARY - 1 for name in ("video_token_id", "audio_token_id") if hasattr(config, name)})
    config.update(recipe.get("config", {}) | {"image_token_id": tokenizer.image_token_id})
    config.vision_config.update(recipe.get("vision", {}))
    with torch.random.fork_rng(devices=[]), patch.object(config, "audio_config", None, create=True):
        torch.manual_seed(0)
        model = _model_class(family)._from_config(config, dtype=torch.float32, attn_implementation="eager")
        _randomize(model)
        model.save_pretrained(folder)
    return model.eval()


def picture(seed, size=(200, 150)):
    return Image.frombytes("RGB", (8, 6), random.Random(seed).randbytes(144)).resize(size, Image.Resampling.BICUBIC)


def data_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def chat(*turns):
    """Chat's messages, for turns of the user and the assistant that are lists of texts and pictures."""
    return _messages(turns, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}})


def _messages(turns, part_of):
    return [
        {
            "role": ("user", "assistant")[number % 2],
            "content": [{"type": "text", "text": each} if isinstance(each, str) else part_of(each) for each in turn],
        }
        for number, turn in enumerate(turns)
    ]


class Reference:
    def __init__(self, folder, model, **options):
        self._model, self._processor, self._options = model, load_processor(folder, remote=False), options

    def inputs(self, *turns):
        messages = _messages(turns, lambda image: {"type": "image"})
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [each for turn in turns for each in turn if not isinstance(each, str)] or None
        return self._processor(images=images, text=text, return_tensors="pt", add_special_tokens=False, **self._options)

    @torch.inference_mode()
    def answer(self, *turns, tokens=8):
        """The prompt's ids, and the ids and log-probabilities of what `generate` gives greedily."""
        inputs = self.inputs(*turns).to(self._model.device)
        options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        output = self._model.generate(**inputs, max_new_tokens=tokens, **options)
        ids = output.sequences[0, -tokens:].tolist()
        logprobs = [logits[0].log_softmax(0)[token].item() for logits, token in zip(output.logits, ids, strict=True)]
        return inputs["input_ids"][0].tolist(), ids, logprobs
