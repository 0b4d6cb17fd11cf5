"""One small model and one load that use every feature of text at once, for the chaos benchmark and for tests.

The model is a Qwen3.5-MoE with random weights: recurrent layers, attention, experts, a vision tower and an MTP head.
"""

import json
import random
from typing import NamedTuple

from tests.node.text.checkpoints import edit_config
from tests.node.text.lora.adapters import make_lora
from tests.node.text.speculation.heads import Eagle, Mtp, save_target
from tests.node.text.vision.checkpoints import VOCABULARY, chat, picture, save_processor

NAME = "text"
ADAPTERS = ("first", "second", "third")  # one more than there are slots
TENANTS = ("heavy", "light")  # each one's name is its key too
ADMIN = "admin"
PATTERN = r"([a-m]{2,5}[0-9] ){12}"
ITEM = {"type": "object", "properties": {"on": {"type": "boolean"}, "side": {"enum": ["left", "right"]}}}
SCHEMA = {"type": "array", "items": ITEM | {"required": ["on", "side"], "additionalProperties": False}, "minItems": 20}
GRAMMARS = [
    {},
    {"structured_outputs": {"regex": PATTERN}, "ignore_eos": False},
    {},
    {"structured_outputs": {"json": SCHEMA}},
]


class Request(NamedTuple):
    tenant: str
    body: dict


class Everything:
    def __init__(self, folder, quantization):
        self.folder, self.model, self._quantization = folder, folder / "model", quantization
        layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
        sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
        self._target = Mtp(self.model, "qwen3_5_moe", **layers, **sizes).target
        tokenizer = save_processor(self.model, "qwen3_5")
        edit_config(self.model, image_token_id=tokenizer.image_token_id)
        adapted = r".*language_model.*\.(q_proj|o_proj|in_proj_qkv|out_proj|shared_expert\.down_proj)"
        for seed, name in enumerate(ADAPTERS):
            make_lora(folder / name, self._target, seed, r=4, target_modules=adapted)
        tenants = {name: {"keys": name, "weight": weight} for name, weight in zip(TENANTS, (3, 1), strict=True)}
        (folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))

    @property
    def weight_flags(self):
        """All that may change an answer, and so what a plain server needs to give the same ones."""
        adapters = [f"--lora={name}={self.folder / name}" for name in ADAPTERS]
        return "--served-model-name", NAME, "--quantization", self._quantization, "--kv-cache-dtype", "fp8", *adapters

    @property
    def access_flags(self):
        return "--tenants", self.folder / "tenants.yaml", "--admin-key", ADMIN

    def proposer_flags(self, proposer):
        folder = self.folder / proposer
        if proposer == "eagle" and not folder.exists():
            Eagle(folder, self._target, "specforge")
        if proposer == "draft" and not folder.exists():
            draft = save_target(folder, "llama", vocab_size=VOCABULARY, max_position_embeddings=1024)
            draft.lm_head.weight.data = self._target.lm_head.weight.data  # so that the two often agree
            draft.save_pretrained(folder)
            save_processor(folder, "qwen3_5")
        return "--speculate", proposer, *(("--draft-model", folder) if folder.exists() else ())


def make_request(number, longest=240):
    """Any 80 in a row have every mix of an adapter or none, a grammar or none, and a picture or none."""
    rng, shared = random.Random(number), random.Random(number % 3)
    letters = "abcdefghij klmnop"
    turn = ["".join(shared.choices(letters, k=100)), "".join(rng.choices(letters, k=rng.randint(1, longest * 3 // 4)))]
    if number % 5 == 0:
        turn.insert(1, picture(number % 7, (128, 96)))
    body = {
        "model": (NAME, *ADAPTERS)[(number + number // 4) % 4],
        "messages": chat(turn),
        "max_tokens": rng.randint(longest // 4, longest),
        "seed": number,
        "temperature": rng.choice([0, 1]),
        "repetition_penalty": rng.choice([1, 1.2]),
        "logprobs": True,  # a random model's tokens depend little on its context, but these show any change in it
    }
    return Request(TENANTS[rng.random() < 0.25], body | GRAMMARS[number % 4])
