import json

import pytest
import torch
from safetensors.torch import save_file
from torch.profiler import profile

from node.linear.packer import Packer
from node.settings import StartupError
from node.weights.tensor_files import TensorFiles

STACK = torch.arange(4 * 64 * 32.0).view(4, 64, 32)
PARTS = {
    "a vector's rows": (STACK[0, 0], {"rows": range(8, 12)}, STACK[0, 0, 8:12]),
    "rows": (STACK[0], {"rows": range(8, 16)}, STACK[0, 8:16]),
    "columns": (STACK[0], {"columns": range(8, 16)}, STACK[0, :, 8:16]),
    "some experts' columns": (STACK, {"experts": range(2, 4), "columns": range(4)}, STACK[2:, :, :4]),
    "two runs of rows": (STACK, {"rows": [range(2, 4), range(34, 36)]}, STACK[:, [2, 3, 34, 35]]),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_worker_copies_only_its_part_of_a_tensor_out_of_the_file(tmp_path, name):
    whole, part, expected = PARTS[name]
    save_file({"weight": whole}, tmp_path / "model.safetensors")
    files = TensorFiles(tmp_path, sliced=True)
    with profile(profile_memory=True) as trace:
        taken = files.take("weight", *whole.shape, **part)
    assert torch.equal(taken, expected) and taken.is_contiguous()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
    assert allocated == taken.untyped_storage().nbytes() == expected.nbytes
    assert torch.equal(TensorFiles(tmp_path, sliced=False).take("weight", *whole.shape, **part), expected)


def test_the_config_may_name_the_index_and_the_index_settles_which_copy_of_a_tensor_counts(tmp_path):
    for number in range(3):
        save_file({"weight": STACK[number], f"only{number}": STACK[3]}, tmp_path / f"{number}.safetensors")
    homes = {f"only{number}": f"{number}.safetensors" for number in range(3)}
    index = tmp_path / "other.safetensors.index.json"
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": index.name}))
    index.write_text(json.dumps({"weight_map": homes | {"weight": "1.safetensors"}}))
    assert torch.equal(TensorFiles(tmp_path, sliced=False).take("weight", 64, 32), STACK[1])
    index.write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(StartupError, match=r"Both .* hold weight"):
        TensorFiles(tmp_path, sliced=False)


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_a_worker_gets_the_codes_that_an_unsharded_rank_has(tmp_path, quantization):
    save_file({"weight": (whole := torch.arange(768.0).sin().view(8, 96))}, tmp_path / "model.safetensors")
    rounded = Packer(None, quantization).rounded
    taken = TensorFiles(tmp_path, sliced=True, before_cut=rounded).take("weight", 8, 96, columns=range(48, 96))
    assert torch.equal(taken.dequantize(), rounded(whole).dequantize()[:, 48:])
