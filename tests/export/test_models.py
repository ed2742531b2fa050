"""What plain transformers loads from an export computes what the trainer's model does."""

import copy
import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from robust_trainer import RobustTrainerError
from robust_trainer.export.comparison import Reference
from tests import faults, tiny
from tests.export.runs import assert_nothing_written, assert_same, base, export, load, logits, saved, small_model, train

EVERYWHERE = pytest.mark.versioned
NEWER_PEFT = pytest.mark.skipif(tiny.TRANSFORMERS < (4, 41), reason="the peft of that day lacks the option")
ADAPTERS = [
    pytest.param({"use_dora": True}, True, id="dora"),
    pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, False, id="saved ends", marks=EVERYWHERE),
    pytest.param({"target_modules": ["q_proj", "lm_head"]}, False, id="adapted head"),
    pytest.param({"trainable_token_indices": [6, 7]}, True, id="trainable tokens"),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, train(folder, model=base(folder), peft_config=tiny.lora()).model


@pytest.fixture
def adapter(trained, tmp_path):
    """A copy without a manifest, so that it can be spoiled in ways that no checksum shows."""
    shutil.copytree(trained[0] / "run/checkpoint-2", tmp_path / "run", ignore=shutil.ignore_patterns("robust_*"))
    return tmp_path / "run"


def adapted(model, spread=0.1, **options):
    """Random steps stand in for training, which some releases of trl can't do with an adapted head."""
    model = peft.get_peft_model(model, tiny.lora(**options))
    for parameter in model.parameters():
        parameter.data += spread * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


def edit(path, change):
    if path.suffix == ".json":
        return path.write_text(json.dumps(change(json.loads(path.read_text()))))
    copied = {name: tensor.clone() for name, tensor in load_file(path).items()}
    return save_file(change(copied), path, metadata={"format": "pt"})


@pytest.mark.parametrize(("options", "stays_tied"), ADAPTERS)
def test_an_adapter_is_merged_into_a_tied_base(tmp_path, options, stays_tied):
    if not set(options) <= set(peft.LoraConfig.__dataclass_fields__):
        pytest.skip("this peft lacks the option")
    model = saved(adapted(base(tmp_path, tie_word_embeddings=True), **options), tmp_path)
    assert export(tmp_path) == 0
    exported = load(tmp_path / "out")
    assert_same(exported, model)
    assert exported.config.tie_word_embeddings == stays_tied
    assert not list((tmp_path / "out").glob("adapter*"))


@EVERYWHERE
def test_new_tokens_and_weights_outside_the_adapter(tmp_path, capsys):
    model, words = base(tmp_path), tiny.tokenizer()
    words.add_tokens(["<one>", "<two>"])
    model.resize_token_embeddings(34)
    model.save_pretrained(tmp_path / "resized")
    model = peft.get_peft_model(model, tiny.lora())
    model.get_base_model().model.norm.weight.requires_grad_()
    trainer, tokens = train(tmp_path, model=model, tokenizer=words), torch.arange(2, 34).reshape(2, 16)
    options = []
    if not any("embed" in name for path in tmp_path.glob("run/checkpoint-2/*.safetensors") for name in load_file(path)):
        assert export(tmp_path) == 1 and "doesn't hold their weights" in capsys.readouterr().err  # Old peft drops them.
        options = ["--base", tmp_path / "resized"]
    assert export(tmp_path, *options) == export(tmp_path, *options, "--no-merge", to="apart") == 0
    assert_same(load(tmp_path / "out"), trainer.model, tokens)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "apart"), trainer.model, tokens)
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (len(reloaded), reloaded.chat_template) == (34, tiny.CHAT_TEMPLATE)


@EVERYWHERE
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("run", ["run", "run/checkpoint-2"])
def test_new_tokens_in_modules_to_save(tmp_path, is_tied, run):
    model = base(tmp_path, tie_word_embeddings=is_tied)
    words = tiny.tokenizer()
    words.add_tokens(["<one>", "<two>"])
    model.resize_token_embeddings(34)
    config = tiny.lora(modules_to_save=["embed_tokens", "lm_head"])
    trainer = train(tmp_path, model=model, tokenizer=words, peft_config=config)
    trainer.save_model()
    tokens = torch.arange(2, 34).reshape(2, 16)
    assert export(tmp_path, run=run) == export(tmp_path, "--no-merge", run=run, to="apart") == 0
    assert_same(load(tmp_path / "out"), trainer.model, tokens)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "apart"), trainer.model, tokens)


def test_a_prompt_is_kept_apart(tmp_path, capsys):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = saved(peft.get_peft_model(base(tmp_path), prompt), tmp_path)
    assert export(tmp_path) == 2 and "--no-merge" in capsys.readouterr().err
    assert export(tmp_path, "--no-merge") == 0
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_the_base_is_loaded_as_the_script_loaded_it(tmp_path):
    base(tmp_path)
    model = load(tmp_path / "base", torch_dtype=torch.bfloat16, rms_norm_eps=0.01)
    expected = logits(train(tmp_path, model=model, peft_config=tiny.lora(target_modules=["down_proj"])).model)
    assert export(tmp_path) == export(tmp_path, "--dtype", "float32", to="wide") == 0
    for name, dtype in ("out", torch.bfloat16), ("wide", torch.float32):
        exported = load(tmp_path / name)
        assert (exported.dtype, exported.config.rms_norm_eps) == (dtype, 0.01)
        assert (logits(exported) - expected).std() < 0.02 * expected.std()


@pytest.mark.parametrize("run", ["run", "final"])
def test_what_was_trained_in_float32_on_a_16_bit_file_is_not_rounded(tmp_path, run):
    model = base(tmp_path, torch.bfloat16).float()
    trainer = train(tmp_path, model=model, peft_config=tiny.lora(modules_to_save=["norm"]), learning_rate=1e-3)
    trainer.save_model(tmp_path / "final")
    assert export(tmp_path, run=run) == export(tmp_path, "--no-merge", run=run, to="apart") == 0
    assert_same(load(tmp_path / "out"), trainer.model)
    assert_same(peft.PeftModel.from_pretrained(load(tmp_path / "base").float(), tmp_path / "apart"), trainer.model)


def test_the_base_is_as_wide_as_it_was_trained(tmp_path):
    trainer = train(tmp_path, model=base(tmp_path, torch.bfloat16).float(), peft_config=tiny.lora())
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), trainer.model)


@pytest.mark.parametrize("active", ["default", "task"])
def test_of_several_adapters_the_trained_one_is_taken(tmp_path, capsys, active):
    model = adapted(base(tmp_path))
    model.add_adapter("task", tiny.lora(init_lora_weights=False))
    model.set_adapter(active)
    train(tmp_path, model=model).save_model(tmp_path / "final")
    for run in ("run/checkpoint-2", "final"):
        assert export(tmp_path, run=run, to=f"out/{run}") == 0
        assert_same(load(tmp_path / "out" / run), model)
    (tmp_path / "final/robust_base.json").unlink()
    assert export(tmp_path, run="final", to="other") == 2 and "several adapters" in capsys.readouterr().err


@NEWER_PEFT
def test_a_base_that_was_changed_at_random_is_refused(tmp_path, capsys):
    saved(adapted(base(tmp_path), init_lora_weights="pissa_niter_4"), tmp_path)
    assert export(tmp_path) == 2 and "random decomposition" in capsys.readouterr().err


def seeing_model(folder):
    if not hasattr(transformers, "Gemma3Config"):
        pytest.skip("this transformers lacks the model")
    words = {
        "vocab_size": 32,
        "head_dim": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "eos_token_id": 1,
    }
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sight = {"vision_config": shape | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
    config = transformers.Gemma3Config(text_config=shape | words, **sight)
    return tiny.published(folder / "base", transformers.Gemma3ForConditionalGeneration(config))


def model_stored_without_its_head(folder):
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=64, eos_token_id=1)
    return tiny.published(folder / "base", transformers.GPT2Model(config))


@pytest.mark.parametrize("change", ["edited", "resized"])
@pytest.mark.parametrize("published", [seeing_model, model_stored_without_its_head])
def test_changed_embeddings_of_a_model_that_is_stored_under_other_names(tmp_path, published, change):
    model = published(tmp_path)
    if change == "resized":
        model.resize_token_embeddings(34)
    model.get_input_embeddings().weight.data[5] += torch.linspace(-1, 1, 16)
    trainer = train(tmp_path, model=model, peft_config=tiny.lora(target_modules=["down_proj", "c_fc"]))
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), trainer.model)


@pytest.mark.parametrize("frozen_again", [False, True])
def test_weights_that_a_callback_thaws_are_resumed_and_exported(tmp_path, frozen_again):
    def thaw(state, model, **_):
        steps = range(1, 2 if frozen_again else 9)
        model.get_base_model().model.norm.requires_grad_(state.global_step in steps)

    def launch():
        model = peft.get_peft_model(base(tmp_path), tiny.lora())
        options = {"optimizers": (torch.optim.AdamW(model.parameters(), 3e-2), None), "max_steps": 6, "save_steps": 3}
        trainer = tiny.ours(
            tmp_path / "run", model=model, callbacks=[faults.At("on_step_begin", range(9), thaw)], **options
        )
        return tiny.trained(trainer, resume_from_checkpoint=True)

    unbroken = launch()
    shutil.rmtree(tmp_path / "run/checkpoint-6")
    assert tiny.same_weights(launch(), unbroken) and export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), unbroken.model)


def test_a_base_that_moved_or_changed(tmp_path, capsys, caplog):
    trainer = train(tmp_path, model=base(tmp_path), peft_config=tiny.lora())
    (tmp_path / "base").rename(tmp_path / "moved")
    assert export(tmp_path) == 2 and "Give --base" in capsys.readouterr().err
    base(tmp_path, seed=1)
    assert export(tmp_path) == 1 and "other weights than the adapter was trained on" in capsys.readouterr().err
    assert_nothing_written(tmp_path)
    assert export(tmp_path, "--base", tmp_path / "moved") == 0 and "other weights" not in caplog.text
    assert_same(load(tmp_path / "out"), trainer.model)


def test_a_base_without_a_name(adapter, tmp_path, capsys):
    edit(adapter / "adapter_config.json", lambda config: config | {"base_model_name_or_path": None})
    assert export(tmp_path) == 2 and "built in memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: dict(list(state.items())[1:]), "lacks 1 of the model's weights"),
        (lambda state: state | {"base_model.model.other.weight": torch.ones(1)}, "no place for 1 weights"),
        (lambda state: {name: one * float("nan") for name, one in state.items()}, "not finite"),
    ],
)
def test_a_spoiled_adapter_is_refused(adapter, tmp_path, capsys, change, cause):
    edit(adapter / "adapter_model.safetensors", change)
    assert export(tmp_path) == 1 and cause in capsys.readouterr().err
    assert_nothing_written(tmp_path)


def test_rounding_that_changes_the_outputs_is_a_mismatch(tmp_path, capsys):
    model = small_model()
    model.lm_head.weight.data += 8  # It shifts all logits alike, and leaves bfloat16 no digits for the rest.
    saved(model, tmp_path)
    assert export(tmp_path, "--dtype", "bfloat16") == 1 and "logits differ" in capsys.readouterr().err
    assert_nothing_written(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_comparison_notices_a_lost_adapter_and_one_changed_value(trained, dtype):
    plain = load(trained[0] / "base", torch_dtype=dtype)
    model = adapted(copy.deepcopy(plain), target_modules=["v_proj"])
    reference = Reference(model, list(range(32)), will_merge=True)
    merged = model.merge_and_unload()
    reference.compare(merged)
    with pytest.raises(RobustTrainerError, match="logits differ"):
        reference.compare(plain)
    reference.note_weights(merged)
    merged.lm_head.weight.data[5, 5] *= 1.01
    with pytest.raises(RobustTrainerError, match="1 weights load with other values"):
        reference.compare(merged)


@EVERYWHERE
def test_an_adapter_that_would_round_away_is_merged_in_float32(tmp_path, caplog):
    model = saved(adapted(base(tmp_path, torch.bfloat16), spread=1e-4), tmp_path)
    assert export(tmp_path) == 0 and "To keep all that it learned" not in caplog.text
    assert "If the run quantized it" in caplog.text  # peft's own save doesn't tell.
    exported = load(tmp_path / "out")
    assert exported.dtype == torch.float32
    assert_same(exported, model.float())
    assert export(tmp_path, "--dtype", "bfloat16", to="narrow") == 0 and "To keep all that it learned" in caplog.text


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_bias_that_has_no_place_in_the_base_is_kept_apart(tmp_path, capsys):
    if "lora_bias" not in peft.LoraConfig.__dataclass_fields__:
        pytest.skip("this peft lacks the option")
    saved(adapted(base(tmp_path), lora_bias=True), tmp_path)
    assert export(tmp_path) == 2 and "--no-merge" in capsys.readouterr().err


@pytest.mark.parametrize("saves", [{}, {"save_strategy": "no"}], ids=["checkpoint", "saved model"])
def test_values_of_the_config_that_are_not_finite_are_kept(tmp_path, saves):
    odd = {"limits": [0.0, math.inf], "floor": -math.inf, "unknown": math.nan}
    base(tmp_path, **odd)
    trainer = train(tmp_path, model=load(tmp_path / "base", limits=[0.5, math.inf]), peft_config=tiny.lora(), **saves)
    if saves:
        trainer.save_model()
    assert export(tmp_path) == 0
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert str({name: written[name] for name in odd}) == str(odd | {"limits": [0.5, math.inf]})


def test_a_base_that_was_rounded_and_widened_again(tmp_path):
    trainer = train(tmp_path, model=base(tmp_path).bfloat16().float(), peft_config=tiny.lora())
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), trainer.model)


def test_a_compiled_model_with_a_head_that_was_trained_apart(tmp_path):
    model = saved(small_model(), tmp_path)
    edit(tmp_path / "run/config.json", lambda config: config | {"tie_word_embeddings": True})
    edit(tmp_path / "run/model.safetensors", lambda state: {f"_orig_mod.{name}": one for name, one in state.items()})
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), model)
    edit(tmp_path / "run/model.safetensors", lambda state: {name: state[name] for name in state if "norm" not in name})
    assert export(tmp_path, to="short") == 1


@pytest.mark.parametrize("stored", [{"eos_token_id": [5], "temperature": 0.5}, None])
def test_the_generation_config_stops_at_the_tokenizers_eos(adapter, trained, tmp_path, stored):
    shutil.copytree(trained[0] / "base", tmp_path / "base")
    edit(tmp_path / "base/generation_config.json", lambda _: {"eos_token_id": 4})
    (adapter / "generation_config.json").unlink(missing_ok=True)
    if stored:
        (adapter / "generation_config.json").write_text(json.dumps(stored))
    assert export(tmp_path, "--base", tmp_path / "base") == 0
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (settings["eos_token_id"], settings.get("temperature")) == (([5, 1], 0.5) if stored else ([4, 1], None))


@NEWER_PEFT
def test_replicated_layers_are_refused(tmp_path, capsys):
    train(tmp_path, model=base(tmp_path), peft_config=tiny.lora(layer_replication=[(0, 2), (1, 2)]))
    assert export(tmp_path) == 1
    refusal = capsys.readouterr().err.splitlines()[-1]
    assert f"would not be the trained model: {tmp_path / 'base'} lacks 9 of the model's weights" in refusal
    assert "among them model.layers.2." in refusal  # The base has two layers, and the run had three.
    assert_nothing_written(tmp_path)


@pytest.mark.parametrize(("bits", "run"), [(4, "final"), (8, "run/checkpoint-2")])
def test_qlora_is_merged_into_the_dequantized_base(tmp_path, bits, run):
    pytest.importorskip("bitsandbytes")
    plain = base(tmp_path, hidden_size=64, intermediate_size=64, initializer_range=0.2)
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = load(tmp_path / "base", quantization_config=settings, device_map="cpu")
    trainer = train(tmp_path, model=model, peft_config=tiny.lora())
    trainer.save_model(tmp_path / "final")
    expected = logits(trainer.model)
    assert export(tmp_path, run=run) == export(tmp_path, "--no-merge", run=run, to="apart") == 0
    exported = load(tmp_path / "out")
    unrounded = peft.PeftModel.from_pretrained(plain, tmp_path / "run/checkpoint-2")
    assert not hasattr(exported.config, "quantization_config")
    errors = [(logits(one) - expected).std() / expected.std() for one in (exported, unrounded)]
    assert errors[0] < errors[1] / (10 if bits == 4 else 1)  # 8-bit layers also round what they are given.
