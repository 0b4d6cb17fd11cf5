"""Each vision family gives transformers' tokens, from the router's prompt through a rank's own scheduler."""

import msgspec
import pytest
from safetensors.torch import load_file

from adapter.roles import Role
from node.settings import StartupError
from node.text.speculation.ngrams import NgramProposer
from tests.node.text.checkpoints import edit_tensors
from tests.node.text.loop import ids, serve
from tests.node.text.speculation.heads import Eagle, Mtp, record_proposals, save_target, speculating
from tests.node.text.test_graphs import graphed
from tests.node.text.vision.checkpoints import FAMILIES, Reference, picture, save_vision_model
from tests.node.text.vision.ranks import CONVERSATIONS, load_tower, vision_runner, work_for


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_answers_as_transformers_does(tmp_path, family):
    reference = Reference(tmp_path, save_vision_model(tmp_path, family, max_position_embeddings=1024))
    runner = vision_runner(tmp_path, max_batch_tokens=80)
    works = [work_for(runner, turns) for turns in CONVERSATIONS]
    expected = [reference.answer(*turns) for turns in CONVERSATIONS]
    assert [work.prompt for work in works] == [prompt for prompt, _, _ in expected]
    assert expected[0][2] != pytest.approx(expected[1][2], abs=1e-2), "the picture makes no difference"

    answers = serve(runner, *works, slots=3, step_tokens=80)
    assert ids(answers) == [tokens for _, tokens, _ in expected]
    for answer, (_, _, logprobs) in zip(answers, expected, strict=True):
        assert [token.score.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=1e-3)

    # Other chunks, proposals, and a recovery from the third token change no bit.
    runner.proposer = NgramProposer()
    resumed = [msgspec.structs.replace(work, output=each.ids[:3]) for work, each in zip(works, answers, strict=True)]
    again = serve(runner, *resumed, step_tokens=71 if "gemma" in family else 13)
    assert [each.tokens for each in again] == [each.tokens[3:] for each in answers]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    save_vision_model(folder := tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")
    return folder


@pytest.mark.interpreted
def test_graphs_keep_the_positions_that_follow_a_picture(tmp_path):
    reference = Reference(tmp_path, save_vision_model(tmp_path, "qwen3_vl", num_hidden_layers=1))
    runner, turns = graphed(tmp_path, "cpu", 2), [picture(1, (96, 64))]
    runner.pictures = load_tower(tmp_path)
    [answer] = serve(runner, work_for(runner, [turns], tokens=3), step_tokens=24)
    assert [token.score.logprob for token in answer.tokens] == pytest.approx(
        reference.answer(turns, tokens=3)[2], abs=1e-3
    )


@pytest.mark.parametrize("proposer", ["mtp", "eagle", "draft"])
def test_a_proposer_that_sees_only_placeholders_changes_no_token(tmp_path, proposer):
    folder, other = tmp_path / "model", tmp_path / "other"
    folder.mkdir()
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = save_vision_model(folder, "qwen3_5", **shape)
    if proposer == "mtp":
        Mtp(other, "qwen3_5", **shape)
        head = {name: each for name, each in load_file(other / "model.safetensors").items() if name.startswith("mtp.")}
        edit_tensors(folder, lambda tensors: tensors.update(head))
    elif proposer == "eagle":
        Eagle(other, model, "speculators")
    else:
        save_target(other, "llama", num_hidden_layers=1)
    runner = speculating(folder, None if proposer == "mtp" else other)
    runner.pictures, seen = load_tower(folder), record_proposals(runner)
    works = [work_for(runner, turns) for turns in CONVERSATIONS[:2]]
    speculated = serve(runner, *works, step_tokens=16)
    assert runner.proposer.name == proposer and any(proposal.tokens for _, proposal in seen)
    reference = Reference(folder, model)
    assert ids(speculated) == [reference.answer(*turns)[1] for turns in CONVERSATIONS[:2]]


def test_a_quantized_model_takes_pictures(qwen):
    exact, rounded = (vision_runner(qwen, quantization=method) for method in (None, "int8"))
    work = work_for(exact, CONVERSATIONS[0], tokens=1)
    [[ours], [theirs]] = (serve(runner, work)[0].tokens for runner in (rounded, exact))
    assert ours.id == theirs.id and 0 < abs(ours.score.logprob - theirs.score.logprob) < 0.1


def test_a_checkpoint_that_lacks_its_tower_serves_text_unless_pictures_are_asked_for(tmp_path, caplog):
    save_vision_model(tmp_path, "llava")
    with pytest.raises(StartupError, match="takes no 'max_pixel', which --mm-processor-kwargs gives"):
        load_tower(tmp_path, Role.MIXED, processor={"max_pixel": 1})
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "projector" in name])
    assert load_tower(tmp_path, Role.MIXED) is None and "served for text alone" in caplog.text
    with pytest.raises(StartupError, match=r"can't take pictures: .* are missing"):
        load_tower(tmp_path, Role.ENCODE)
