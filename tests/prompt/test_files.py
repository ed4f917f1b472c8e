"""What is read from a model's folder besides the vocabulary."""

import json

import pytest

from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.routes import ROUTES
from tests.prompt.corpus import ASK, WEATHER, chat
from tests.prompt.models import BOS, END, added_token, body, encoder_for, spelled, write_model


def ids(encoder, prompt):
    encoded = encoder.encode(ROUTES[COMPLETIONS](body({"prompt": prompt})))
    return encoded.token_ids(encoded.exact)


def test_truncation_and_padding_saved_in_the_file_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "Ā",
    }
    encoder = encoder_for(tmp_path, spec={"truncation": truncation, "padding": padding})
    assert ids(encoder, "abc") == [BOS, *b"abc"]


def test_the_config_adds_tokens_and_changes_their_flags(tmp_path):
    added = {END: added_token("<|end|>") | {"rstrip": True}, END + 1: added_token("<new>")}
    encoder = encoder_for(tmp_path, added_tokens_decoder=added, pad_token="<pad>")
    assert ids(encoder, "<|end|>  <new><pad>") == [BOS, END, END + 1, END + 2]


@pytest.mark.parametrize(("name", "digits"), [("GPT2Tokenizer", [END + 1]), ("TokenizersBackend", [*b"12"])])
def test_a_class_that_transformers_rebuilds_loses_the_files_pre_tokenizer(tmp_path, name, digits):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    stages = {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level],
    }
    encoder = encoder_for(tmp_path, spec={"pre_tokenizer": stages}, merges=[("1", "2")], tokenizer_class=name)
    assert ids(encoder, "12") == [BOS, *digits]


def test_older_models_name_special_tokens_in_a_file_of_their_own(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))
    assert (
        spelled(encoder_for(tmp_path, "{{ eos_token }}").encode(ROUTES[CHAT](body(chat(ASK))))) == "<|end|>"
    )


NAMED = [{"name": "default", "template": "config"}, {"name": "tool_use", "template": "config tools"}]


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ({}, None, ["config", "config tools"]),
        ({"chat_template.jinja": "file"}, None, ["file", "file"]),
        (
            {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "t"},
            None,
            ["file", "t"],
        ),
        ({"chat_template.json": '{"chat_template": "processor"}'}, None, ["processor", "config tools"]),
        ({"chat_template.jinja": "file"}, "given", ["given", "given"]),
    ],
)
def test_which_template_serves_chats_without_tools_and_with(tmp_path, files, given, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    encoder = encoder_for(tmp_path, given, chat_template=NAMED)
    assert [
        spelled(encoder.encode(ROUTES[CHAT](body(chat(ASK, tools=t))))) for t in (None, [WEATHER])
    ] == expected


@pytest.mark.parametrize(
    ("files", "template", "why"),
    [
        ({}, None, "--chat-template"),
        ({}, "\n{% if %}", "line 2"),
        ({"config.json": {"architectures": ["GptOssForCausalLM"]}}, "x", "without a template"),
        ({"config.json": {"model_type": "mistral3"}, "params.json": {}}, "x", "without a template"),
    ],
)
def test_with_no_usable_template_only_chat_steps_down(tmp_path, caplog, files, template, why):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    encoder = encoder_for(tmp_path, chat_template=template)
    assert encoder.encode(ROUTES[CHAT](body(chat(ASK)))).exact == 0
    assert ids(encoder, "a") == [BOS, *b"a"]
    assert encoder.status.startswith("text: chat only") and why in encoder.status
    assert len(caplog.records) == 1


def test_a_workers_own_path_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load_encoder(TokenizerSource(str(tmp_path / "missing")))


def test_cached_hub_files_work_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    write_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert ids(load_encoder(TokenizerSource("someone/tiny")), "a") == [BOS, *b"a"]
