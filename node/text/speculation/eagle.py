"""An EAGLE-3 head: a Llama layer whose attention reads a token beside a mix of the target's inner hidden states."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from node.cache.layout import Cache, CacheLayout, KvShape
from node.kernels.batch import Batch
from node.kernels.device import upload_indices
from node.kernels.interface import Norm, Rotary
from node.linear.packer import Packer
from node.settings import ModelSettings, StartupError
from node.text.layers.attention import Attention
from node.text.layers.linear import Embedding, Linear
from node.text.layers.part import WHOLE
from node.text.layers.rope import Rope
from node.text.models.model import Model
from node.text.speculation.eagle_config import read_eagle_config
from node.text.speculation.embedding import embed, whole_embedding
from node.weights.quantized import dense, join_rows
from node.weights.tensor_files import TensorFiles


class EagleHead:
    """Its output head covers only the commonest tokens. A checkpoint's optional parts are known by their tensors."""

    def __init__(self, folder: Path, settings: ModelSettings, target: Model, target_folder: Path) -> None:
        config, window, self._options, self.taps = read_eagle_config(folder, target.layer_count)
        if config.vocab_size != target.vocab_size:
            raise StartupError(
                f"{folder} is for a vocabulary of {config.vocab_size:,} tokens, but the model has "
                f"{target.vocab_size:,}. Use the head that was trained for this model."
            )
        self.kernels, self._target, self._eps = target.kernels, target, config.rms_norm_eps
        self.hidden_size = width = config.hidden_size
        self._files, self._packer = TensorFiles(folder, sliced=False), Packer(self.kernels, settings.quantization)
        root = "model." if "model.fc.weight" in self._files else ""
        layer = f"{root}midlayer." if f"{root}midlayer.hidden_norm.weight" in self._files else f"{root}layers.0."
        if f"{layer}hidden_norm.weight" not in self._files:
            raise StartupError(f"{folder} has no hidden_norm, so it is an earlier EAGLE. Baton runs only EAGLE-3.")

        tapped = len(self.taps) * target.hidden_size
        self._mix_norm = self._norm_if_there(f"{root}input_norm", tapped)
        self._tap_norms = [self._norm_if_there(f"{root}fc_norm.{i}", target.hidden_size) for i in range(len(self.taps))]
        self._mix = self._linear({f"{root}fc": width}, tapped)
        self._token_norm, self._hidden_norm, self._mlp_norm = (
            self._norm(layer + name, width) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        size, attention, inner = config.head_size, f"{layer}self_attn.", config.intermediate_size
        self._widths = [heads * size for heads in (config.num_attention_heads, config.kv_heads, config.kv_heads)]
        self._qkv = self._linear(
            {f"{attention}{x}_proj": n for x, n in zip("qkv", self._widths, strict=True)}, 2 * width
        )
        self._head_norms = [self._norm_if_there(f"{attention}{x}_norm", size) for x in "qk"]
        self._rope = Rope(config.rope_parameters, size, self.kernels.device)
        self._attention = Attention(self.kernels, 0, size**-0.5, window)
        self._output = self._linear({f"{attention}o_proj": width}, self._widths[0])
        self._gate_up = self._linear({f"{layer}mlp.gate_proj": inner, f"{layer}mlp.up_proj": inner}, width, gated=True)
        self._down = self._linear({f"{layer}mlp.down_proj": width}, inner)
        self._final_norm = self._norm(f"{root}norm", width)
        self._embedding = self._read_embedding(f"{root}embed_tokens.weight", target_folder)
        self._vocabulary = self._read_vocabulary(folder)
        self._files.skip("t2d", "verifier_")  # for training
        self._files.check_all_taken()

        options = target.dtype, settings, target.context_length, self.kernels.page_order
        self.cache_layout = CacheLayout([KvShape(config.kv_heads, size)], *options)
        self.weight_bytes = self._packer.nbytes

    def read(self, output: Tensor) -> Tensor:
        tapped = output[:, self._target.hidden_size :]
        if any(self._tap_norms):
            parts = zip(tapped.chunk(len(self.taps), dim=1), self._tap_norms, strict=True)
            tapped = torch.cat([self.kernels.normalized(x, norm) if norm else x for x, norm in parts], dim=1)
        self._mix.into(tapped, mixed := output.new_empty(len(output), self.hidden_size), norm=self._mix_norm)
        return mixed

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int], hidden: Tensor) -> Tensor:
        self._rope.extend(batch.longest - 1)
        both = hidden.new_empty(len(batch), 2 * self.hidden_size)
        tokens, states = both.chunk(2, dim=1)
        self.kernels.normalize(embed(self._embedding, batch), self._token_norm, tokens)
        self.kernels.normalize(hidden, self._hidden_norm, states)
        query, key, value = self._qkv(both).split_with_sizes(self._widths, dim=1)
        attended = hidden.new_empty(query.shape)
        self._attention.into(query, key, value, attended, batch, cache, Rotary(self._rope.cos_sin, *self._head_norms))
        if not wanted:
            return hidden[:0]
        output = (states if self._options.norm_before_residual else hidden).clone(memory_format=torch.contiguous_format)
        if len(wanted) < len(batch):
            rows = upload_indices(wanted, hidden.device)
            output, attended = output[rows], attended[rows]
        self._output.into(attended, output, add=True)
        self._gate_up.into(
            output, inner := output.new_empty(len(output), self._down.matrix.inputs), norm=self._mlp_norm
        )
        self._down.into(inner, output, add=True)
        return self.kernels.normalized(output, self._final_norm) if self._options.norm_output else output

    def logits(self, output: Tensor, target: Model) -> Tensor:
        normalized = output if self._options.norm_output else self.kernels.normalized(output, self._final_norm)
        if self._vocabulary is None:
            return target.logits(normalized)
        head, tokens = self._vocabulary
        with self.kernels.beside_torch():
            logits = output.new_full((len(output), self._target.vocab_size), -torch.inf, dtype=torch.float32)
            return logits.index_copy_(1, tokens, head(normalized).float())

    def _read_embedding(self, name: str, target_folder: Path) -> Embedding:
        count = self._target.vocab_size
        if name not in self._files and self.hidden_size == self._target.hidden_size:
            return whole_embedding(self._target, target_folder, self._packer)
        table = self._packer.vocabulary(self._files.take(name, count, self.hidden_size))
        return Embedding(self.kernels, table, WHOLE, count)

    def _read_vocabulary(self, folder: Path) -> tuple[Linear, Tensor] | None:
        """Its output head, and the target's token for each of that head's outputs. None if it shares the target's."""
        whole, files = self._target.vocab_size, self._files
        count = self._options.draft_vocab_size or whole
        if "lm_head.weight" not in files and (count, self.hidden_size) == (whole, self._target.hidden_size):
            return None
        tokens = torch.arange(count)
        if count != whole or "d2t" in files:
            tokens += dense(files.take("d2t", count)).long()  # it holds differences
        if not 0 <= tokens.min() <= tokens.max() < whole:
            raise StartupError(f"d2t in {folder} names tokens outside the model's {whole:,}.")
        head = self._packer.vocabulary(files.take("lm_head.weight", count, self.hidden_size))
        return Linear(self.kernels, head), tokens.to(self.kernels.device)

    def _linear(self, outputs: dict[str, int], inputs: int, *, gated: bool = False) -> Linear:
        """The named layers, as one."""
        files = self._files
        weight = join_rows([files.take(f"{name}.weight", count, inputs) for name, count in outputs.items()])
        bias = None
        if any(f"{name}.bias" in files for name in outputs):
            bias = torch.cat([dense(files.take(f"{name}.bias", count)) for name, count in outputs.items()])
        return Linear(self.kernels, self._packer.layer(weight, bias, gated=gated))

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(dense(self._files.take(f"{name}.weight", width)).to(self.kernels.device, torch.float32), self._eps)

    def _norm_if_there(self, name: str, width: int) -> Norm | None:
        return self._norm(name, width) if f"{name}.weight" in self._files else None
