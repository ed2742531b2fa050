"""An export that transformers 5 wrote is the same model on transformers 4.

``tests/fixtures/export`` holds what 5.27 writes, and every stack loads that. To renew it, run this file as a module.
"""

import json
import math
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from robust_trainer.export import configs
from tests import tiny
from tests.export.runs import export, load, logits, small_model, train

STORED = Path(__file__).parents[1] / "fixtures/export"
WRITES_THE_STORED = pytest.mark.skipif(tiny.TRANSFORMERS != (5, 27), reason="other releases write other fields")
TOKENS = torch.arange(4, 20)[None]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4}


def rope(kind="default", theta=77.0, **options):
    return {"rope_type": kind, "rope_theta": theta, **options}


# By model type: what transformers 5 is given, and what transformers 4 must read.
CONFIGS = {
    "llama": ({"rope_parameters": rope("llama3", **LLAMA3)}, {"rope_theta": 77.0, "rope_scaling": LLAMA3}),
    "qwen3": ({"rope_parameters": rope("yarn", factor=4.0)}, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "qwen3_moe": ({"num_experts": 3}, {"num_experts": 3}),
    "gpt_neox": ({"rope_parameters": rope(partial_rotary_factor=0.5)}, {"rotary_emb_base": 77.0, "rotary_pct": 0.5}),
    "phi3": ({"rope_parameters": rope("longrope", **FACTORS)}, {"rope_scaling": {"type": "longrope", **FACTORS}}),
    "gemma3_text": (
        {"rope_parameters": {"sliding_attention": rope(theta=33.0), "full_attention": rope("linear", factor=8.0)}},
        {"rope_theta": 77.0, "rope_local_base_freq": 33.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "granitemoehybrid": (
        {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4},
        {"layer_types": ["mamba", "attention"], "time_step_limit": [0.0, math.inf]},
    ),
}


def write_configs(folder):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    for model_type, (given, _) in CONFIGS.items():
        file = folder / f"{model_type}.json"
        transformers.AutoConfig.for_model(model_type, **shape, **json.loads(json.dumps(given))).to_json_file(file)
        configs.respell(file)


def merging_tokenizer():
    vocabulary = {word: number for number, word in enumerate([*tiny.SPECIALS, *tiny.LETTERS[:25], "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "additional_special_tokens": ["<user>", "<assistant>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHAT_TEMPLATE, **special)


def write_model(folder):
    """Returns the logits of the model that was exported."""
    model = small_model(num_hidden_layers=1, initializer_range=0.3, rope_parameters=rope("linear", factor=2.0))
    model.save_pretrained(folder / "run")
    merging_tokenizer().save_pretrained(folder / "run")
    assert export(folder, to="model") == 0
    return logits(model, TOKENS)[0, -1].tolist()


def descriptions(folder):
    found = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return {name: content | {"transformers_version": None} for name, content in found.items()}


@WRITES_THE_STORED
def test_todays_export_writes_the_stored_files(tmp_path):
    write_model(tmp_path)
    assert descriptions(tmp_path / "model") == descriptions(STORED / "model")
    write_configs(tmp_path)
    assert descriptions(tmp_path) == descriptions(STORED / "configs")


@pytest.mark.versioned
def test_the_stored_export_is_the_same_model_and_tokenizer():
    expected = torch.tensor(json.loads((STORED / "logits.json").read_text()))
    torch.testing.assert_close(logits(load(STORED / "model"), TOKENS)[0, -1], expected, atol=1e-4, rtol=1e-4)
    words = transformers.AutoTokenizer.from_pretrained(STORED / "model")
    chat = words.apply_chat_template([{"role": "user", "content": "abc"}], tokenize=False)
    assert dict(words(chat)) == {"input_ids": [4, 31, 8, 1], "attention_mask": [1] * 4}
    assert words.decode([4, 31, 5, 1], skip_special_tokens=True) == "ab"


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS != (4, 57), reason="the last release of transformers 4 knows all these models")
@pytest.mark.parametrize("model_type", CONFIGS)
def test_transformers_4_reads_the_stored_config(model_type):
    config = transformers.AutoConfig.from_pretrained(STORED / f"configs/{model_type}.json")
    for name, expected in CONFIGS[model_type][1].items():
        found = getattr(config, name)
        assert {key: found[key] for key in expected} == expected if isinstance(expected, dict) else found == expected


@pytest.mark.versioned
def test_a_base_is_rebuilt_as_the_other_generation_recorded_it():
    by_4 = {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "return_dict_in_generate": False}
    by_5 = {"rope_parameters": rope("linear", factor=2.0)}
    trained = load(STORED / "model")
    for recorded in (by_4, by_5):
        config = configs.as_trained(small_model(num_hidden_layers=1).config, {"model_type": "llama", **recorded})
        assert torch.equal(logits(load(STORED / "model", config=config), TOKENS), logits(trained, TOKENS))


@pytest.mark.parametrize("saves", [{}, {"save_strategy": "no"}], ids=["checkpoint", "saved model"])
def test_the_sentencepiece_model_is_kept_for_the_vocabulary_that_it_describes(tmp_path, saves):
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.model").write_bytes(b"pieces")
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    words.add_tokens(["<new>"])
    model = tiny.published(tmp_path / "base", small_model(vocab_size=33))
    trainer = train(tmp_path, model=model, tokenizer=words, **saves)
    if saves:
        trainer.save_model()
    assert export(tmp_path) == 0 and (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"
    merging_tokenizer().save_pretrained(tmp_path / "other")
    model.save_pretrained(tmp_path / "other")
    assert export(tmp_path, "--base", tmp_path / "base", run="other", to="again") == 0
    assert not (tmp_path / "again/tokenizer.model").exists()


if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    (STORED / "configs").mkdir(parents=True)
    write_configs(STORED / "configs")
    with tempfile.TemporaryDirectory() as scratch:
        (STORED / "logits.json").write_text(json.dumps(write_model(Path(scratch))) + "\n")
        shutil.copytree(Path(scratch, "model"), STORED / "model")
