"""What ``from_pretrained`` loads computes what the trainer's model computes."""

import copy
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from robust_trainer import CheckpointError
from robust_trainer.cli import main
from tests import faults, tiny
from tests.preflight.cases import chat, chats, tokenized

can_compile = pytest.mark.skipif(tiny.TORCH < (2, 2), reason="this torch can't compile on this Python")


def loads_the_same(folder, trainer):
    try:
        loaded = AutoModelForCausalLM.from_pretrained(folder)
    except (OSError, ValueError, RuntimeError, AttributeError):
        return False
    return torch.allclose(tiny.logits(loaded), tiny.logits(trainer.model), atol=1e-5)


def with_compiled_layer():
    net = tiny.model()
    net.model.layers[0].mlp = torch.compile(net.model.layers[0].mlp, backend="eager")
    return net


def compiled_whole():
    net = torch.compile(tiny.model(), backend="eager")
    net.forward = net._orig_mod.forward  # The wrapper's names are the fault, and tracing would take a minute.
    return net


@can_compile
@pytest.mark.versioned
@pytest.mark.parametrize("net", [with_compiled_layer, compiled_whole])
def test_a_compiled_model_reloads_and_resumes(tmp_path, net):
    def build(kind, name, **options):
        return kind(tmp_path / name, model=net(), save_steps=3, **options)

    try:
        stock = tiny.trained(build(tiny.stock, "stock"))
    except KeyError:
        pytest.skip("this accelerate takes a compiled layer for its own work, and stock can't be built")
    ours = tiny.trained(build(tiny.ours, "ours"))
    ours.save_model(tmp_path / "final")
    assert tiny.same_weights(ours, stock)
    assert loads_the_same(tmp_path / "final", ours) and loads_the_same(tmp_path / "ours/checkpoint-6", ours)
    assert tiny.TRANSFORMERS >= (5, 0) or not loads_the_same(tmp_path / "stock/checkpoint-6", stock)
    for name in ("ours", "stock"):
        start = str(tmp_path / name / "checkpoint-3")
        assert tiny.same_weights(tiny.trained(build(tiny.ours, f"from-{name}"), resume_from_checkpoint=start), ours)


@pytest.mark.versioned
@pytest.mark.parametrize("is_declared_tied", [True, False])
def test_the_saved_config_says_whether_the_head_is_tied(tmp_path, is_declared_tied):
    net = tiny.model(tie_word_embeddings=is_declared_tied)
    shared = net.get_input_embeddings().weight
    net.lm_head.weight = copy.deepcopy(shared) if is_declared_tied else shared
    if not is_declared_tied and tiny.TRANSFORMERS >= (5, 0):
        net.all_tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    trainer = tiny.trained(tiny.ours(tmp_path, model=net, save_steps=6))
    trainer.save_model(tmp_path / "final")
    assert loads_the_same(tmp_path / "final", trainer) and loads_the_same(tmp_path / "checkpoint-6", trainer)
    assert len(faults.events(tmp_path, "tying_declared")) == 1


@pytest.mark.versioned
@pytest.mark.parametrize("change", ["embeddings", "norm", "new tokens"])
def test_an_adapter_is_saved_with_what_differs_from_its_base(tmp_path, change):
    def reloads(kind):
        base = tiny.published(tmp_path / "base")
        if change == "new tokens":
            base.resize_token_embeddings(36)
        net = get_peft_model(base, tiny.lora())
        {"embeddings": base.get_input_embeddings(), "norm": base.model.norm}.get(
            change, torch.nn.Module()
        ).requires_grad_()
        tiny.trained(kind(tmp_path / "run", model=net)).save_model(tmp_path / "final")
        again = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        again.resize_token_embeddings(base.config.vocab_size)
        return torch.equal(tiny.logits(PeftModel.from_pretrained(again, tmp_path / "final")), tiny.logits(net))

    assert change == "new tokens" or not reloads(tiny.stock)
    assert reloads(tiny.ours)


def test_a_second_stage_keeps_what_the_first_learned_outside_the_adapter(tmp_path):
    first = get_peft_model(tiny.published(tmp_path / "base"), tiny.lora())
    first.base_model.model.model.norm.requires_grad_()
    trainer = tiny.trained(tiny.ours(tmp_path / "first", model=first))
    first.base_model.model.model.norm.requires_grad_(False)
    trainer.save_model()

    def loaded(name):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return PeftModel.from_pretrained(base, tmp_path / name, is_trainable=True)

    assert torch.equal(tiny.logits(second := loaded("first")), tiny.logits(first))
    tiny.trained(tiny.ours(tmp_path / "second", model=second, save_steps=6)).save_model()
    assert torch.equal(tiny.logits(loaded("second")), tiny.logits(second))
    assert main(["export", str(tmp_path / "second"), "--to", str(tmp_path / "export")]) == 0
    assert loads_the_same(tmp_path / "export", SimpleNamespace(model=second))


@pytest.mark.versioned
@pytest.mark.parametrize("options", [{}, {"background_save": True}, {"accept_findings": ["unsaved_weights"]}], ids=str)
def test_peft_loads_a_checkpoint_with_a_merged_base_and_trained_norms(tmp_path, options):
    first = get_peft_model(tiny.published(tmp_path / "base"), tiny.lora(init_lora_weights=False))
    net = get_peft_model(first.merge_and_unload(), tiny.lora())
    net.get_base_model().model.norm.requires_grad_()
    trainer = tiny.trained(tiny.ours(tmp_path / "run", model=net, max_steps=2, save_steps=2, **options))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loaded = PeftModel.from_pretrained(base, tmp_path / "run/checkpoint-2")
    assert torch.equal(tiny.logits(loaded), tiny.logits(net)) == ("accept_findings" not in options)
    assert not faults.findings(tmp_path / "run")
    if not options:
        assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
        assert loads_the_same(tmp_path / "export", trainer)


def test_a_model_that_is_written_with_other_values_is_refused(tmp_path):
    trainer = tiny.ours(tmp_path)
    trainer.model.save_pretrained = tiny.model(seed=1).save_pretrained
    with pytest.raises(CheckpointError, match="other values"):
        trainer.save_model()
    assert not (tmp_path / "model.safetensors").exists()


def test_an_untouched_base_adds_nothing_to_an_adapter(tmp_path):
    def saved(kind):
        net = tiny.published(tmp_path / "base").bfloat16().float()
        tiny.trained(kind(tmp_path / "run", model=net, peft_config=tiny.lora(), max_steps=1)).save_model()
        return (tmp_path / "run/adapter_model.safetensors").read_bytes()

    assert saved(tiny.ours) == saved(tiny.stock)


@pytest.mark.versioned
@pytest.mark.parametrize("adapter", [False, True])
def test_the_saved_generation_config_stops_where_the_turns_end(tmp_path, adapter):
    def stops(kind):
        words = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("<eos>", "<bos>"))
        words.add_special_tokens({"additional_special_tokens": ["<bos>"]})
        options = {"peft_config": tiny.lora()} if adapter else {}
        data = chats([chat()] * 8)
        base = tiny.published(tmp_path / "base")
        tiny.trained(kind(tmp_path, model=base, tokenizer=words, train_dataset=data, **options)).save_model()
        return torch.tensor(GenerationConfig.from_pretrained(tmp_path).eos_token_id).flatten().tolist()

    assert stops(tiny.ours) == [1, 3]
    assert len(faults.events(tmp_path, "base_stop_tokens")) == adapter


def test_a_healthy_models_stop_tokens_stay(tmp_path):
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=chats([chat()] * 8)))
    assert trainer.model.generation_config.eos_token_id in (1, [1])
    assert not faults.events(tmp_path, "stop_tokens")


class Knob:
    """An object that torch refuses to unpickle."""

    factor = 1.0


@pytest.mark.skipif(tiny.TORCH < (2, 6), reason="this torch unpickles anything")
def test_a_checkpoint_that_would_not_load_is_named_at_the_first_save(tmp_path):
    def build(kind, folder):
        net = tiny.model()
        optimizer = torch.optim.AdamW(net.parameters())
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer)
        schedule.knob = Knob()
        return kind(folder, model=net, optimizers=(optimizer, schedule), save_steps=2)

    build(tiny.ours, tmp_path).train()
    (event,) = faults.events(tmp_path, "unresumable")
    assert event["step"] == 2 and "scheduler.pt holds tests.checkpoints.test_reloadable.Knob" in event["message"]
    with pytest.raises(Exception, match="Knob"):
        build(tiny.stock, tmp_path / "stock").train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_the_stop_tokens_are_left_alone_without_the_checkpoints_guard(tmp_path):
    words = tiny.tokenizer(bos_token="<bos>")

    def stops(name, **options):
        trainer = tiny.trained(
            tiny.ours(tmp_path / name, max_steps=1, **tokenized([[6, 7, 3]] * 4), tokenizer=words, **options)
        )
        return trainer.model.generation_config.eos_token_id

    assert stops("on") == [1, 3]
    assert stops("off", disabled_guards=["checkpoints"]) in (1, [1])
