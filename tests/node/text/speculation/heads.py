"""Heads with seeded weights in their published layouts, and plain references for what they propose.

Each target's embedding outweighs its layers, and each head passes the embedding through beside its random weights. So
the two often agree, but not always, and every weight of the head bears on its confidences.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from node.settings import ModelSettings
from node.text.runner import TextRunner
from tests.census.small_models import small_model
from tests.node.text.checkpoints import edit_tensors, save_tokenizer
from tests.node.text.driver import load_runner

LOUD = 12.0  # the size of an embedding's channel, where a layer adds about 1
QWEN = "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
DEEPSEEK = "eh_proj", "enorm", "hnorm", "shared_head.norm"


def speculating(folder, draft=None, *, memory=2**32, device="cpu", **settings) -> TextRunner:
    settings = ModelSettings(**{"kv_blocks": 64, "draft_quantization": "none"} | settings)
    return load_runner(folder, settings, device, memory, draft)


def record_proposals(runner):
    """Gives a list that fills with (text, proposal). They are three tokens deep, which is quick to check."""
    seen, propose, runner.proposer.max_depth = [], runner.proposer.propose, 3

    def recording(stems):
        proposals = propose(stems)
        seen.extend(([*stem.row.work.prompt, *stem.output], each) for stem, each in zip(stems, proposals, strict=True))
        return proposals

    runner.proposer.propose = recording
    return seen


def rms(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def save_target(folder: Path, model_type: str, **overrides):
    model = small_model(model_type, tie_word_embeddings=False, **overrides)
    table = model.get_input_embeddings().weight.data
    table.copy_(LOUD * torch.randn(table.shape, generator=torch.Generator().manual_seed(1)))
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer_class="TokenizersBackend")
    return model


class _Reference:
    @torch.inference_mode()
    def propose(self, text, depth):
        """Greedy tokens and their probabilities, with no cache: each depth runs the whole text again."""
        hidden, tokens, chances = self.read(text[:-1]), list(text[1:]), []
        for _ in range(depth):
            output, logits = self.run(hidden, torch.tensor(tokens))
            chance, token = logits[-1].softmax(0).max(0)
            hidden, tokens, chances = (
                torch.cat([hidden, output[-1:]]),
                [*tokens, token.item()],
                [*chances, chance.item()],
            )
        return tokens[len(text) - 1 :], chances


class Mtp(_Reference):
    """Saves a target, with the last layer of another model of its family as the head's."""

    def __init__(self, folder: Path, model_type: str, **overrides):
        self.target, donor = save_target(folder, model_type, **overrides), small_model(model_type, seed=5, **overrides)
        config, self.trunk = donor.config.get_text_config(), self.target.base_model.get_decoder()
        count, width, qwen = config.num_hidden_layers, config.hidden_size, model_type.startswith("qwen")
        self.layer, self.eps = donor.base_model.get_decoder().layers[-1], config.rms_norm_eps
        donor.save_pretrained(folder / "donor")
        stored = load_file(folder / "donor/model.safetensors")
        own = {name: name.partition(f"layers.{count - 1}.") for name in stored if "visual" not in name}
        root = next(root for root, found, _ in own.values() if found)
        prefix = "mtp.layers.0." if qwen else f"{root}layers.{count}."
        tensors = {prefix + end: stored[name] for name, (_, found, end) in own.items() if found}

        random = torch.Generator().manual_seed(2)
        self.projection = torch.randn(width, 2 * width, generator=random) * 0.15 + LOUD * torch.eye(width, 2 * width)
        self.norms = [1 + 0.1 * torch.randn(width, generator=random) for _ in range(2)]
        self.norms.append(self.trunk.norm.weight.data + qwen)
        names = QWEN if qwen else [prefix + name for name in DEEPSEEK]
        values = [self.projection, *(norm - 1.0 * qwen for norm in self.norms)]  # Qwen's norms add 1 to their weights
        tensors |= {f"{name}.weight": value for name, value in zip(names, values, strict=True)}
        if not qwen:
            tensors[f"{prefix}embed_tokens.weight"] = self.trunk.embed_tokens.weight.data.clone()
            tensors[f"{prefix}shared_head.head.weight"] = self.target.lm_head.weight.data.clone()
        edit_tensors(folder, lambda all_tensors: all_tensors.update(tensors))
        if not qwen:
            config = json.loads((folder / "config.json").read_text())
            config.get("text_config", config)["num_nextn_predict_layers"] = 1
            (folder / "config.json").write_text(json.dumps(config))

    def read(self, text):
        return self.trunk(torch.tensor([text]), use_cache=False).last_hidden_state[0]

    def run(self, hidden, tokens):
        pair = rms(self.trunk.embed_tokens(tokens), self.norms[0], self.eps), rms(hidden, self.norms[1], self.eps)
        x, positions = (torch.cat(pair, 1) @ self.projection.T)[None], torch.arange(len(tokens))[None]
        if hasattr(self.trunk.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        x = self.layer(x, position_embeddings=self.trunk.rotary_emb(x, positions), attention_mask=mask)
        output = rms(x[0], self.norms[2], self.eps)
        return output, self.target.lm_head(output)


class Eagle(_Reference):
    """Saves a head for `target`, in the layout of EAGLE's `authors`, of `specforge` or of `speculators`.

    Attention is its only way to the token. So the first of its heads is built to attend to its own slot.
    """

    HEADS, SIZE, INNER, EPS, THETA = 2, 64, 40, 1e-5, 500.0

    def __init__(self, folder: Path, target, layout: str):
        self.target, self.layout, text = target, layout, target.config.get_text_config()
        count, vocabulary, width, size = text.num_hidden_layers, text.vocab_size, text.hidden_size, self.SIZE
        self.taps = {"authors": (2, count // 2, count - 3), "specforge": (1, 3, count), "speculators": (0, 2)}[layout]
        self.tokens = torch.tensor([token for token in range(vocabulary) if token % 16 != 5])
        random, both = torch.Generator().manual_seed(3), self.HEADS * size

        def noise(*shape):
            return torch.randn(shape, generator=random) * (0.1 if len(shape) == 1 else shape[1] ** -0.5)

        self.w = w = {f"{name}_proj": noise(both, 2 * width) for name in "qkv"}
        w["q_proj"][:size] = w["k_proj"][:size] = 3 * torch.eye(size, 2 * width)
        w["v_proj"][:size] = torch.eye(size, 2 * width)
        w["o_proj"] = noise(width, both) + 2 * LOUD * torch.eye(width, both)
        w |= {name: noise(self.INNER, width) for name in ("gate_proj", "up_proj")}
        w |= {"down_proj": noise(width, self.INNER), "fc": noise(width, len(self.taps) * width) / LOUD}
        w |= {name: 1 + noise(width) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        w["norm"] = target.get_decoder().norm.weight.data + target.config.model_type.startswith("qwen3_5")
        w["lm_head"] = target.lm_head.weight.data[self.tokens]

        layer = {"model_type": "llama", "hidden_size": width, "intermediate_size": self.INNER, "head_dim": size}
        layer |= {"num_attention_heads": self.HEADS, "num_key_value_heads": self.HEADS, "num_hidden_layers": 1}
        layer |= {"vocab_size": vocabulary, "rms_norm_eps": self.EPS, "rope_theta": self.THETA}
        config, prefix = layer | {"architectures": ["LlamaForCausalLM"]}, "midlayer."
        if layout == "specforge":  # which numbers layers by their outputs
            ids = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]}
            config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": ids}
            w |= {f"fc_norm.{index}": 1 + noise(width) for index in range(3)}
        elif layout == "speculators":
            config, prefix = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}, "layers.0."
            config |= {"eagle_aux_hidden_state_layer_ids": self.taps, "norm_before_residual": True, "norm_output": True}
            w["embed_tokens"] = target.get_input_embeddings().weight.data + LOUD * noise(vocabulary, width)
            w["input_norm"] = 1 + noise(2 * width)
        inside = dict.fromkeys([f"{x}_proj" for x in "qkvo"], f"{prefix}self_attn.")
        inside |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], f"{prefix}mlp.")
        inside |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], prefix)
        tensors = {f"{inside.get(name, '')}{name}.weight": weight.clone() for name, weight in w.items()}
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), self.tokens)
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.tokens)}))

    def _norm(self, x, name):
        return rms(x, self.w[name], self.EPS) if name in self.w else x

    def read(self, text):
        trunk, before_norm = self.target.base_model, []
        with trunk.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0])):
            states = trunk(torch.tensor([text]), use_cache=False, output_hidden_states=True).hidden_states
        states = [*states[:-1], *before_norm]
        tapped = [self._norm(states[tap][0], f"fc_norm.{index}") for index, tap in enumerate(self.taps)]
        return self._norm(torch.cat(tapped, 1), "input_norm") @ self.w["fc"].T

    def run(self, hidden, tokens):
        w, count, newer = self.w, len(tokens), self.layout == "speculators"
        embedded = w.get("embed_tokens", self.target.get_input_embeddings().weight)[tokens]
        normalized = self._norm(hidden, "hidden_norm")
        both = torch.cat([self._norm(embedded, "input_layernorm"), normalized], 1)
        q, k, v = ((both @ w[f"{x}_proj"].T).view(count, self.HEADS, -1).transpose(0, 1) for x in "qkv")
        turns = torch.polar(
            torch.ones(1), torch.arange(count)[:, None] / self.THETA ** (torch.arange(0, self.SIZE, 2) / self.SIZE)
        )
        q, k = (torch.complex(*x.chunk(2, -1)) * turns for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in (q, k))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
        x = (normalized if newer else hidden) + attended @ w["o_proj"].T
        inner = self._norm(x, "post_attention_layernorm")
        x = x + (functional.silu(inner @ w["gate_proj"].T) * (inner @ w["up_proj"].T)) @ w["down_proj"].T
        logits = torch.full((count, self.target.config.vocab_size), -torch.inf)
        logits[:, self.tokens] = self._norm(x, "norm") @ w["lm_head"].T
        return self._norm(x, "norm") if newer else x, logits
