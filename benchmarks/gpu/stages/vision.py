"""Pictures go through a tower on the device, and the steps after them replay CUDA graphs with the right positions.

It runs a rank's scheduler in this process, since embeddings cross between ranks as bytes in main memory.
"""

from pathlib import Path

from torch import Tensor

from benchmarks.gpu.answers import Answer
from benchmarks.gpu.check import Check, Wrong
from benchmarks.gpu.reference import judge
from tests.node.text.loop import ids, serve
from tests.node.text.vision.checkpoints import Reference, save_vision_model
from tests.node.text.vision.ranks import CONVERSATIONS, vision_runner, work_for

FAMILIES = "qwen3_vl", "gemma3", "mistral3"
STEP_TOKENS = 80


def run(check: Check) -> None:
    for family in FAMILIES if check.on_gpu else FAMILIES[:1]:
        with check.part(family):
            _check_family(check, family)


def _check_family(check: Check, family: str) -> None:
    (folder := Path(check.folder, family)).mkdir()
    reference = Reference(folder, save_vision_model(folder, family))
    settings = {"dtype": "bfloat16", "max_batch": 4, "max_batch_tokens": STEP_TOKENS}
    runner = vision_runner(folder, "cuda:0" if check.on_gpu else "cpu", **settings)
    if check.on_gpu and ", CUDA graphs" not in runner.summary:
        raise Wrong(f"it runs with {runner.summary}")
    works = [work_for(runner, turns) for turns in CONVERSATIONS]
    outputs = ids(serve(runner, *works, slots=4, step_tokens=STEP_TOKENS))
    answers = [Answer(work.prompt, tokens) for work, tokens in zip(works, outputs, strict=True)]

    def pictures(answer: Answer) -> dict[str, Tensor]:
        inputs = reference.inputs(
            *next(turns for turns, each in zip(CONVERSATIONS, answers, strict=True) if each is answer)
        )
        return {name: tensor for name, tensor in inputs.items() if name not in ("input_ids", "attention_mask")}

    judge(check, folder, {"pictures": answers}, f"{family}: ", pictures=pictures)
