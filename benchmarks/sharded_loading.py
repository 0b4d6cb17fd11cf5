"""Measures each worker's peak memory while it loads its share of a model, on real processes. Needs Linux.

The peak is resident memory, mapped files included, above that of a process that has loaded a tiny model of the family.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

from node.process.machine import return_freed_memory
from node.settings import ModelSettings, Sharding
from node.text.layers.part import Part
from node.text.models.model import load_model
from tests.census.small_models import small_config

WORKERS = 4
WIDE = {"vocab_size": 16384, "hidden_size": 1024, "num_attention_heads": 16}
GROUPED = WIDE | {"num_key_value_heads": 4, "head_dim": 64}
LATENT = {"num_key_value_heads": 16, "q_lora_rank": 256, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64}
MODELS = {  # as deep as the shallowest published ones, and much narrower
    "qwen3_moe": GROUPED | {"num_hidden_layers": 24, "num_experts": 8, "moe_intermediate_size": 512},
    "deepseek_v3": WIDE | LATENT | {"num_hidden_layers": 24, "n_routed_experts": 8, "moe_intermediate_size": 512},
    "gpt_oss": GROUPED | {"num_hidden_layers": 24, "num_local_experts": 16, "intermediate_size": 1024},
    "qwen3_5_text": GROUPED
    | {"num_hidden_layers": 24, "intermediate_size": 3072, "linear_num_key_heads": 8, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
LAYOUTS = [Sharding(tp=4), Sharding(tp=4, ep=4), Sharding(tp=2, pp=2)]


def save(folder: Path, model_type: str, **sizes: int) -> None:
    """In bfloat16, and gpt-oss's experts in MXFP4. Weights repeat one run of random values, which is quick."""
    config = small_config(model_type, **sizes, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    values, tensors = torch.randn(2**25).bfloat16() / 32, {}
    for name, shape in ((name, each.shape) for name, each in model.state_dict().items()):
        if model_type == "gpt_oss" and re.search(r"experts\.\w+_proj$", name):
            groups = shape[0], shape[2], shape[1] // 32
            tensors[f"{name}_blocks"] = values.view(torch.uint8)[: shape.numel() // 2].view(*groups, 16).clone()
            tensors[f"{name}_scales"] = torch.full(groups, 119, dtype=torch.uint8)
        elif match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):  # as published: a tensor for each
            halves = match[2].split("_")
            for each in (f"{match[1]}.{number}.{half}_proj.weight" for number in range(shape[0]) for half in halves):
                tensors[each] = values[: shape[1:].numel() // len(halves)].view(-1, shape[2]).clone()
        else:
            tensors[name] = values[: shape.numel()].view(shape).clone()
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    quantized = {"quantization_config": {"quant_method": "mxfp4"}} if model_type == "gpt_oss" else {}
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | quantized))


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def work(worker: int, root: Path, meeting: str, sharding: Sharding) -> tuple[int, int]:
    """Its peak, and the bytes of the weights that it keeps."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}/rendezvous", rank=worker, world_size=WORKERS)
    part, settings = Part.joined(sharding, worker), ModelSettings(max_model_len=256)
    tiny = load_model(root / "tiny", settings, "cpu", part)  # it brings in the family's code and the libraries' pages
    gc.collect()
    gc.disable()  # as a rank does until it has loaded
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = status("VmRSS"), load_model(root / "large", settings, "cpu", part)
    peak = status("VmHWM") - before
    dist.barrier()
    del tiny
    return peak, model.weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODELS), metavar="MODEL_TYPE")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.census.small_models", "node.text.models.transformers.model"])
    for model_type in parser.parse_args().model_types:
        with tempfile.TemporaryDirectory() as folder:
            save((root := Path(folder)) / "tiny", model_type, intermediate_size=128)
            save(root / "large", model_type, **MODELS[model_type])
            size = (root / "large/model.safetensors").stat().st_size
            for sharding in (each for each in LAYOUTS if each.ep == 1 or model_type != "qwen3_5_text"):
                with tempfile.TemporaryDirectory() as meeting, context.Pool(WORKERS) as pool:
                    found = pool.starmap(work, [(worker, root, meeting, sharding) for worker in range(WORKERS)], 1)
                print(
                    f"{model_type:14} {size / 2**20:4.0f} MiB  {sharding!s:14}  the largest share is "
                    f"{max(share for _, share in found) / size:.2f} of it; "
                    f"a peak is at most {max(peak / share for peak, share in found):.2f}x its worker's share",
                    flush=True,
                )


if __name__ == "__main__":
    main()
