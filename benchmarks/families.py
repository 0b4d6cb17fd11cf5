"""Saves checkpoints of about 0.5 B seeded random weights, with SmolLM2's tokenizer, for `baton bench` to compare on."""

import argparse
from pathlib import Path

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True, "eos_token_id": 2}
FAMILIES = {
    "qwen3_moe": {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {  # the layers of Qwen3.5-0.8B
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each family")
    root = parser.parse_args().folder
    for model_type, sizes in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **COMMON, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(root / model_type)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(root / model_type)
        print(f"{root / model_type}: {model.num_parameters():,} parameters")


if __name__ == "__main__":
    main()
