import json
import shutil

import pytest
from jinja2 import Environment

from node.settings import StartupError
from tests.node.text.checkpoints import CHAT_TEMPLATE, edit_config, make_checkpoint
from tests.node.text.driver import make_runner

FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def test_generation_config_gives_the_defaults_and_the_stop_tokens(folder):
    values = {"eos_token_id": [0, 7, 9999], "temperature": 0.6, "top_k": 20, "top_p": None, "max_length": 5}
    write(folder / "generation_config.json", values)
    card = make_runner(folder).card
    assert card.stop_tokens == [0, 7, 2]  # the last is the tokenizer's
    assert card.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert card.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def test_without_generation_config_the_config_gives_the_stop_tokens(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=11)
    assert make_runner(folder).card.stop_tokens == [11, 2]


def test_the_flag_beats_the_template_file_which_beats_the_tokenizer_config(folder):
    assert make_runner(folder).card.chat_template == CHAT_TEMPLATE
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert make_runner(folder).card.chat_template == "one\ntwo"
    assert make_runner(folder, chat_template="mine").card.chat_template == "mine"


def test_a_processors_template_serves_where_the_tokenizer_has_none(folder):
    write(folder / "chat_template.json", {"chat_template": "the processor's"})
    assert make_runner(folder).card.chat_template == CHAT_TEMPLATE
    write(folder / "tokenizer_config.json", {})
    assert make_runner(folder).card.chat_template == "the processor's"


def test_named_templates_are_chosen_by_whether_there_are_tools(folder):
    named = {"rag": "no", "tool_use": "\n{{ tools[0] }}\n  ", "default": "\nplain\n"}
    write(folder / "tokenizer_config.json", {"chat_template": [{"name": n, "template": t} for n, t in named.items()]})
    jinja = Environment(trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(make_runner(folder).card.chat_template)
    for name, tools in (("default", None), ("tool_use", ["hammer"])):
        assert template.render(tools=tools) == jinja.from_string(named[name]).render(tools=tools)


def test_max_model_len_may_shorten_the_context_but_not_lengthen_it(folder):
    assert make_runner(folder).card.context_length == 512
    assert make_runner(folder, max_model_len=100).card.context_length == 100
    with pytest.raises(StartupError, match=r"513.*512"):
        make_runner(folder, max_model_len=513)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor_load(folder, encoding):
    expected = make_runner(folder).card
    for name in FILES:
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert make_runner(folder).card == expected


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("content", [b'{"a": 1,}', b"[]", b"\xff\x00\xfe", b""])
def test_a_broken_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"/{name}"):
        make_runner(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("config.json", {}),
        ("generation_config.json", {"temperature": "warm"}),
        ("tokenizer_config.json", {"chat_template": 3}),
        ("tokenizer.json", {"model": {}}),
        ("modules.json", [3]),
    ],
)
def test_a_file_with_a_bad_value_is_named(folder, name, value):
    write(folder / name, value)
    with pytest.raises(StartupError, match=rf"\b{name}"):
        make_runner(folder)


def test_a_folder_without_a_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    write(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        make_runner(folder)


@pytest.mark.parametrize(("mode", "size"), [("lasttoken", 72), ("mean_tokens", 0)])
def test_a_checkpoint_that_pools_otherwise_gives_no_embeddings(folder, mode, size):
    write(folder / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])
    write(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True, "pooling_mode_cls_token": False})
    assert make_runner(folder).card.embedding_size == size
