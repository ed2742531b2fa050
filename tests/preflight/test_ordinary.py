"""The set-ups of trl's documentation raise no alarm, and no check gives up on them."""

import json

import peft
import pytest
import transformers
from datasets import Dataset, load_dataset
from PIL import Image

from robust_trainer.compat.versions import CUTS_WHILE_TOKENIZING
from tests import tiny

from .cases import alarms, chat, chats, judge, needs, tokenized, tokenizer_with_bos, unchecked

GENERATION_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} <eos> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
new_trl = pytest.mark.skipif(bool(CUTS_WHILE_TOKENIZING), reason="this trl does not take it")
streams = needs("dataset_text_field")


def streamed_file(folder):
    path = folder / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in tiny.texts()))
    return load_dataset("json", data_files=str(path), streaming=True, cache_dir=str(folder))["train"]


def case(name, options, *marks):
    return pytest.param(options, id=name, marks=marks)


ORDINARY = [
    case("text", lambda _: {}),
    case("bos", lambda _: {"tokenizer": tokenizer_with_bos()}),
    case("messages", lambda _: {"train_dataset": chats([chat()] * 4)}),
    case("completion", lambda _: {"train_dataset": Dataset.from_list([{"prompt": "a", "completion": " b "}] * 4)}),
    case(
        "chat completion",
        lambda _: {"train_dataset": Dataset.from_list([{"prompt": chat()[:1], "completion": chat()[1:]}] * 4)},
        new_trl,
    ),
    case("packing", lambda _: {"packing": True, "max_length": 32}, needs("packing_strategy")),
    case(
        "assistant only",
        lambda _: {
            "train_dataset": chats([chat() + chat()] * 4),
            "tokenizer": tiny.tokenizer(chat_template=GENERATION_TEMPLATE),
            "assistant_only_loss": True,
        },
        needs("assistant_only_loss"),
    ),
    case("lora", lambda _: {"peft_config": tiny.lora()}),
    case("lora embeddings", lambda _: {"peft_config": tiny.lora(modules_to_save=["embed_tokens"])}),
    case("prompt", lambda _: {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)}),
    case("stream", lambda _: {"train_dataset": tiny.rows().to_iterable_dataset(2).shuffle(seed=1)}, streams),
    case("chat stream", lambda _: {"train_dataset": chats([chat()] * 4).to_iterable_dataset()}, new_trl),
    case("streamed file", lambda folder: {"train_dataset": streamed_file(folder)}, streams),
    case("tokenized", lambda _: tokenized([[6, 7, 1]] * 4)),
    case("ids", lambda _: {"train_dataset": Dataset.from_dict({"input_ids": [[6, 7, 1]] * 4})}, streams),
]


@pytest.mark.parametrize("options", ORDINARY)
def test_no_alarm(tmp_path, options):
    _, found = judge(tmp_path, **options(tmp_path))
    assert not alarms(found) and not unchecked(found)
    assert found.summary["rows_sampled"] >= 4 and found.summary["trained_share"] > 0
    assert any(trained for _, trained in found.summary["example"])


def vision_data(**text):
    return Dataset.from_list([{"images": [Image.new("RGB", (8, 8), (40 * i, 0, 0))], **text} for i in range(4)])


def vision_language():
    template = (
        "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<eos> {% endfor %}"
        "{% if add_generation_prompt %}<assistant> {% endif %}"
    )
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pixels = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    processor = transformers.LlavaProcessor(
        pixels(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **shape)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny.model(vocab_size=33).config, image_token_index=32
    )
    return transformers.LlavaForConditionalGeneration(config), processor


@needs("assistant_only_loss")
@pytest.mark.parametrize("shape", ["messages", "prompt"])
def test_no_alarm_on_a_vision_language_model(tmp_path, shape):
    model, processor = vision_language()
    text = {"messages": chat()} if shape == "messages" else {"prompt": chat()[:1], "completion": chat()[1:]}
    options = {"model": model, "tokenizer": processor, "train_dataset": vision_data(**text), "max_steps": 1}
    trainer, found = judge(tmp_path, max_length=None, **options)
    assert not found.found
    assert "<image>" in found.text and found.summary["rows_sampled"] == 4
    trainer.train()
    assert alarms(judge(tmp_path, max_length=11, **options)[1])["answers_cut"] == "warn"


@needs("padding_free")
def test_no_alarm_on_a_vision_collator_of_the_users(tmp_path):
    model, processor = vision_language()

    def collate(rows):
        batch = processor(
            text=[row["text"] for row in rows], images=[row["image"] for row in rows], return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 32, -100)
        return batch

    data = Dataset.from_list([{"image": Image.new("RGB", (8, 8)), "text": "<image> a b <eos>"}] * 4)
    as_given = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
    _, found = judge(tmp_path, model=model, tokenizer=processor, train_dataset=data, data_collator=collate, **as_given)
    assert not found.found
    assert found.summary["example"][-1] == ["a b <eos>", True]
