"""How the examples read a published model's config.json, weights and tokenizer."""

import json
import types

import gpt2
import jax
import llama
import numpy as np
import pretrained
import pytest
from safetensors.flax import load_file, save_file

import jmp_scaling as js
from tests.project.test_finetuning import copy_of

SCALING = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = SCALING | {"original_max_position_embeddings": 16}


def configured(tmp_path, changes):
    file = copy_of("llama", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return file.parent


def loss_of(folder):
    params, loss_fn, _ = llama.load(str(folder))
    with jax.default_matmul_precision("highest"):
        tokens = (np.arange(80) ** 2 % 31).reshape(2, 40)
        return float(loss_fn(js.cast_floating(params, "float32"), tokens))


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"rope_scaling": SHORT}, 4.039468),
        ({"rope_scaling": SHORT, "rope_theta": 500}, 4.037665),
        ({"rope_scaling": SCALING}, 4.104268),
        ({"rope_scaling": None, "rope_theta": 500, "partial_rotary_factor": 1.0}, 4.118671),
        ({"original_max_position_embeddings": 64}, 4.126159),
        ({"hidden_act": "swish"}, 4.118671),
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, changes, expected):
    assert loss_of(configured(tmp_path, changes)) == pytest.approx(expected)


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    file = copy_of("llama", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    assert loss_of(file.parent) == pytest.approx(4.118671)


@pytest.mark.parametrize(
    "changes, key",
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"rope_scaling": {k: v for k, v in SHORT.items() if k != "factor"}}, "factor"),
        ({"rope_scaling": SHORT | {"factor": 0}}, "factor"),
        ({"rope_scaling": SHORT | {"high_freq_factor": 0.5}}, "high_freq_factor"),
        ({"rope_scaling": "llama3"}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": SHORT}}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
    ],
    ids=str,
)
def test_a_bad_value_gets_one_line_that_names_its_key(tmp_path, changes, key):
    with pytest.raises(SystemExit, match=rf"\Aerror: config.json \w+ '{key}'.*\Z"):
        llama.load(str(configured(tmp_path, changes)))


@pytest.mark.parametrize(
    "key, value", [("activation_function", "relu"), ("scale_attn_by_inverse_layer_idx", True)]
)
def test_gpt2_refuses_what_it_does_not_implement(key, value):
    with pytest.raises(SystemExit, match=key):
        gpt2.make_loss({"n_layer": 1, "n_head": 1, key: value})


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=str)
def test_a_tied_table_may_be_stored_under_either_name(tmp_path, names):
    file = copy_of("qwen2", tmp_path) / "model.safetensors"
    weights = load_file(file)
    table = weights.pop("model.embed_tokens.weight")
    weights |= {f"{name}.weight": table for name in names}
    file.unlink()  # The arrays may still be mapped to it.
    save_file(weights, file)
    assert loss_of(file.parent) == pytest.approx(3.799561)


def test_a_head_of_its_own_is_not_dropped(tmp_path):
    with pytest.raises(SystemExit, match="Set tie_word_embeddings to false"):
        llama.load(str(configured(tmp_path, {"tie_word_embeddings": True})))


def test_tokenizers_before_1_0_have_no_compile(tmp_path, monkeypatch):
    old = types.SimpleNamespace(encode=str.split)
    monkeypatch.setattr(pretrained, "Tokenizer", types.SimpleNamespace(from_str=lambda _: old))
    assert llama.load(str(copy_of("llama", tmp_path)))[2] is old
