import os

import datasets
import pytest
import transformers
from PIL import Image

from robust_trainer.compat.vision import WHY_NO_IMAGES
from tests import tiny
from tests.cli.test_images import TEMPLATE, save_vision_model
from tests.sft import chats
from tests.sft.chats import answer, user

pytestmark = pytest.mark.skipif(bool(WHY_NO_IMAGES), reason="this trl trains on no images")


def on_pictures(folder, conversations, template=TEMPLATE, **options):
    save_vision_model(folder / "base")
    processor = transformers.AutoProcessor.from_pretrained(folder / "base")
    processor.chat_template = template
    paths = [str(folder / f"{number}.png") for number in range(len(conversations))]
    for path in paths:
        Image.effect_noise((20, 20), 60).save(path)
    if len(paths) > 1:
        os.truncate(paths[0], 60)
    rows = chats.table(conversations, images=[[path] for path in paths]).cast_column(
        "images", datasets.Sequence(datasets.Image())
    )
    net = transformers.LlavaForConditionalGeneration.from_pretrained(folder / "base")
    return tiny.ours(folder / "run", model=net, tokenizer=processor, train_dataset=rows, **options)


@pytest.mark.versioned
def test_answers_about_an_image_are_trained_after_their_served_prompts(tmp_path):
    forgetful = TEMPLATE.replace("{% for part", "{% if loop.last and m.role == 'assistant' %}z {% endif %}{% for part")
    turns = [user("b"), answer("b"), user("c"), answer("d")]
    opening = "<user> <image> <image> <image> <image> b <eos> <assistant>"
    expected = {
        TEMPLATE: [f"{opening}[b <eos>]<user> c <eos> <assistant>[d <eos>]"],
        forgetful: [f"{opening}[z b <eos>]", f"{opening} b <eos> <user> c <eos> <assistant>[z d <eos>]"],
    }
    for template, sequences in expected.items():
        trainer = on_pictures(tmp_path, [turns], template, assistant_only_loss=True, max_steps=1)
        assert [text.strip() for text in chats.batches(trainer)[0]] == sequences
    trainer.train()


def test_a_damaged_image_in_the_first_row_is_left_out_and_named(tmp_path, caplog):
    turns = [user("a"), answer("b")]
    on_pictures(tmp_path, [turns] * 100, max_steps=2, per_device_train_batch_size=50).train()
    assert "Left out of training, as it can't be read or collated: row 0 (" in caplog.text
