"""Events name the rows that caused them, by their place in the dataset that the user passed."""

import html

import pytest
import torch
from datasets import Dataset

from robust_trainer.cli import main
from tests import faults, tiny
from tests.preflight.cases import needs, pad

BAD, BAD_TEXT = 3, "a <bos> b <eos>"  # No other row has that token.


def data(place=17):
    return Dataset.from_dict({"text": [*tiny.texts(24)[:place], BAD_TEXT, *tiny.texts(24)[place:23]]})


def poisoned():
    net = tiny.model()
    net.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: output * torch.where(inputs[0] == BAD, torch.nan, 1.0)[..., None]
    )
    return net


def skipped(folder, **options):
    options = {"train_dataset": data(), "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, **options}
    tiny.ours(folder, model=poisoned(), max_steps=3, **options).train()
    (event,) = faults.events(folder, "step_skipped")
    return event


@pytest.mark.versioned
def test_the_guilty_row_is_named_and_shown_as_text(tmp_path):
    event = skipped(tmp_path)
    assert (event["rows"], event["texts"]) == ([17], [BAD_TEXT])
    assert main(["report", str(tmp_path)]) == 0
    assert f'<pre class="row">{html.escape(BAD_TEXT)}</pre>' in (tmp_path / "report.html").read_text()


@pytest.mark.versioned
def test_the_index_is_into_the_users_selection(tmp_path):
    given = data().shuffle(seed=1)
    options = {"shuffle_dataset": True} if "shuffle_dataset" in tiny.STOCK_FIELDS else {}
    assert skipped(tmp_path, train_dataset=given, **options)["rows"] == [list(given["text"]).index(BAD_TEXT)]


@pytest.mark.versioned
def test_rows_that_trl_drops_still_count(tmp_path):
    ids = [[6 + row, 7, 8, 1] for row in range(23)] + [[6, BAD, 8, 1]]
    given = Dataset.from_dict({"input_ids": ids, "labels": [[-100] * 4, *ids[1:]]}).select(range(23, -1, -1))
    assert skipped(tmp_path, train_dataset=given.select([*range(1, 24), 0]), data_collator=pad)["rows"] == [23]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"input_ids": [6 + index, BAD if index == 5 else 7, 1]}


def test_a_torch_dataset_has_indices_too(tmp_path):
    trainer = tiny.ours(tmp_path, model=poisoned(), max_steps=12, data_collator=pad)
    trainer.train_dataset = Rows()
    trainer.train()
    assert faults.events(tmp_path, "step_skipped")[0]["rows"] == [5]


def test_a_stream_gives_text(tmp_path):
    assert skipped(tmp_path, train_dataset=data().to_iterable_dataset())["rows"] == [BAD_TEXT]


@needs("packing_strategy")
def test_packing_gives_text(tmp_path):
    tiny.ours(tmp_path, model=poisoned(), train_dataset=data(), packing=True, max_length=32, max_steps=4).train()
    assert faults.events(tmp_path, "step_skipped")[0]["rows"] == [BAD_TEXT]


def test_a_spike_is_narrowed_without_changing_the_weights(tmp_path):
    def run(kind):
        cycle = Dataset.from_dict({"text": ["a b c d <eos>", "a b c d e <eos>"] * 40 + ["z q w r t y u <eos>"]})
        net = tiny.model(attention_dropout=0.1)
        return tiny.trained(kind(tmp_path, model=net, train_dataset=cycle, max_steps=82, learning_rate=0.03))

    assert tiny.same_weights(run(tiny.stock), run(tiny.ours))
    assert [80] in [event["rows"] for event in faults.events(tmp_path, "spike")]


def test_a_shortage_names_the_rows_of_its_batch(tmp_path):
    given = Dataset.from_dict({"text": [*tiny.texts(7), " ".join(tiny.LETTERS) + " <eos>"]})
    trainer = tiny.ours(tmp_path, train_dataset=given, max_steps=4)
    faults.limit_memory(trainer, 40)
    trainer.train()
    (event,) = faults.events(tmp_path, "out_of_memory")
    assert len(event["rows"]) == 2 and 7 in event["rows"]


@pytest.mark.skipif("padding_free" not in tiny.STOCK_FIELDS, reason="this trl has no padding_free")
def test_a_bad_step_is_skipped_in_a_model_class_without_source(tmp_path):
    typed = {"Llama": type(tiny.model()), "__name__": __name__}
    exec(
        "class Mine(Llama):\n def forward(self, input_ids, labels, **k):\n"
        "  return super().forward(input_ids, labels=labels, **k)",
        typed,
    )
    options = {"padding_free": True, "max_length": None, **tiny.WHOLE_LOGITS}
    trainer = tiny.ours(tmp_path, model=typed["Mine"](tiny.model().config), **options)
    faults.poison_loss(trainer, [2]).train()
    assert len(faults.events(tmp_path, "step_skipped")) == 1
    assert "did not check" not in str(faults.events(tmp_path, "preflight_finding"))
