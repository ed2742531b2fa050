"""The command trains a vision-language model from ``messages`` and ``images``."""

from pathlib import Path

import pytest
import transformers
from PIL import Image

from robust_trainer import DataError
from robust_trainer.cli import sft
from robust_trainer.compat.vision import WHY_NO_IMAGES
from tests import tiny
from tests.data.samples import CHAT, turn

from .test_mixtures import write
from .test_sft import build, workplace  # noqa: F401

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
PATCHES = 4  # Of one image.


def save_vision_model(folder):
    words = tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    layout = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, words, chat_template=TEMPLATE, **layout).save_pretrained(folder)
    eye = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=eye,
        text_config=tiny.model(vocab_size=len(words)).config,
        image_token_index=words.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)


@pytest.mark.versioned
def test_the_images_of_a_mixture_reach_the_model_or_are_refused():
    marked = {"messages": [turn("user", "e <image> f <image>"), CHAT[1]], "images": ["red.png", "red.png"]}
    write("set/shown.jsonl", [{"messages": CHAT, "images": ["blue.png"]}, marked])
    write("told.jsonl", [{"messages": [turn("user", letter), CHAT[1]]} for letter in "gh"])
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(f"set/{colour}.png")
    flags = "--model_name_or_path seeing --max_steps 1 --per_device_train_batch_size 4"
    block = "datasets: [{path: told.jsonl}, {path: set/shown.jsonl}]\n"
    if WHY_NO_IMAGES:
        with pytest.raises(DataError, match="shown.jsonl: its rows have images, and this trl .* Install trl 0.24"):
            build(flags, block)
        return
    save_vision_model("seeing")
    trainer = build(flags, block)
    [batch] = trainer.get_train_dataloader()
    reddest = batch["pixel_values"].mean(dim=(2, 3)).argmax(dim=1) == 0
    assert sorted(reddest.tolist()) == [False, True, True]
    places = (batch["input_ids"] == trainer.model.config.image_token_index).sum(dim=1)
    assert sorted(places.tolist()) == [0, 0, PATCHES, 2 * PATCHES]
    projector = trainer.model.model.multi_modal_projector.linear_1.weight
    before = projector.detach().clone()
    assert sft.run(trainer) == 0
    assert not projector.equal(before) and Path("out/model.safetensors").is_file()
