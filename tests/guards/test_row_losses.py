import json

import pytest
import torch
from datasets import Dataset

from robust_trainer import RobustSFTTrainer
from robust_trainer.step.rows.ranking import Ranked, Ranking
from tests import faults, tiny
from tests.preflight.cases import needs

GARBAGE = "q e z b w k m c y h <eos>"
FROZEN = {"learning_rate": 0.0, "max_steps": 1, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}


def mixed():
    return Dataset.from_dict({"text": tiny.texts(6), "source": ["web", "faq", "web", "web", "faq", "web"]})


def by_source(prefix):
    """The mean over each source's labels, with every row computed alone."""
    net, words = tiny.model(), tiny.tokenizer()
    losses = {}
    for row in mixed():
        ids = words(row["text"], return_tensors="pt")["input_ids"]
        each = torch.nn.functional.cross_entropy(net(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        losses.setdefault(f"{prefix}/{row['source']}", []).extend(each.tolist())
    return pytest.approx({name: sum(values) / len(values) for name, values in losses.items()}, rel=1e-5)


def logged(trainer, prefix):
    return {
        key: value for row in trainer.state.log_history for key, value in row.items() if key.startswith(f"{prefix}/")
    }


class OwnLoss(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        chances = outputs.logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
        loss = -chances[labels[:, 1:] >= 0].mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.versioned
@pytest.mark.contract
def test_each_sources_loss_is_logged_without_another_forward_pass(tmp_path):
    options = {"train_dataset": mixed(), "eval_dataset": mixed(), "eval_strategy": "steps", "eval_steps": 1}
    trainer = tiny.ours(tmp_path, disabled_guards=["preflight", "loss_scaling"], **options, **FROZEN)
    calls = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert logged(trainer, "loss") == by_source("loss")
    assert logged(trainer, "eval_loss") == by_source("eval_loss")
    assert len(calls) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"fast_steps": True},
        {"trim_padding": True, "dataloader_num_workers": 1},
        {"trainer_class": OwnLoss},
        {"train_dataset": mixed().to_iterable_dataset(), "peft_config": tiny.lora(target_modules=["q_proj"])},
        pytest.param({"packing": True, "max_length": 24}, marks=needs("packing_strategy")),
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_sources_losses_are_the_same_however_the_step_is_made(tmp_path, options):
    options = {"trainer_class": RobustSFTTrainer, "train_dataset": mixed(), **FROZEN, **options}
    assert logged(tiny.trained(tiny.build(output_dir=tmp_path, **options)), "loss") == by_source("loss")


@pytest.mark.parametrize("sources", [[f"page {number}" for number in range(20)], ["the text to be translated"] * 20])
def test_a_column_of_addresses_or_texts_is_neither_logged_nor_saved(tmp_path, sources):
    rows = Dataset.from_dict({"text": tiny.texts(20), "source": sources})
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=rows, max_steps=1, save_steps=1))
    assert not logged(trainer, "loss") and set(worst(tmp_path)["sources"]) == {None}
    assert sources[0][:5].encode() not in (tmp_path / "checkpoint-1/robust_resume_0.pt").read_bytes()


def test_a_loader_on_other_rows_names_no_wrong_ones(tmp_path):
    class Sorted(RobustSFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(
                self.train_dataset.select([1, 4, 0, 2, 3, 5]), 3, collate_fn=self.data_collator
            )

    found = logged(tiny.trained(tiny.build(Sorted, tmp_path, train_dataset=mixed(), **FROZEN)), "loss")
    assert found == (by_source("loss") if tiny.TRL >= (0, 15) else {})  # An older trl removes the column.


def worst(folder):
    rows = map(json.loads, (folder / "_robust/events.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == "worst_rows"][-1]


def test_a_planted_row_is_the_worst_and_a_resume_gives_the_same_list_and_logs(tmp_path):
    texts = [*tiny.texts(17), GARBAGE, *tiny.texts(40)[17:]]
    rows = Dataset.from_dict({"text": texts, "source": ["a", "b"] * 20 + ["a"]}).shuffle(seed=0)
    options = {"train_dataset": rows, "max_steps": 22, "per_device_train_batch_size": 8, "learning_rate": 3e-2}
    options |= {"save_steps": 20, "logging_steps": 7}
    unbroken = tiny.trained(tiny.ours(tmp_path, **options))
    found = worst(tmp_path)
    assert len(found["numbers"]) == 20
    assert rows[found["numbers"][0]]["text"] == found["texts"][0] == GARBAGE
    assert min(found["steps"]) > 12
    resumed = tiny.trained(tiny.ours(tmp_path / "again", **options), resume_from_checkpoint=f"{tmp_path}/checkpoint-20")
    assert logged(resumed, "loss") == logged(unbroken, "loss")
    assert all(worst(tmp_path / "again")[name] == found[name] for name in ("numbers", "losses", "steps", "texts"))


@pytest.mark.parametrize("step", [2, 11])
def test_a_crash_saves_the_losses_of_the_steps_before_it_whether_or_not_they_were_read(tmp_path, step):
    """The passes are read in batches. With three in a step, one batch ends in step 11, just before this crash."""
    rows = Dataset.from_dict({"text": tiny.texts(80), "source": ["a", "b"] * 40})
    options = {"train_dataset": rows, "max_steps": 13, "gradient_accumulation_steps": 3, "logging_steps": 12}
    unbroken = tiny.trained(tiny.ours(tmp_path / "unbroken", **options))
    crashing = tiny.ours(tmp_path, save_steps=100, **options)
    crashing.add_callback(faults.At("on_step_begin", step, faults.boom))
    with pytest.raises(faults.Boom):
        crashing.train()
    resumed = tiny.trained(tiny.ours(tmp_path, save_steps=100, **options), resume_from_checkpoint=True)
    assert logged(resumed, "loss") == logged(unbroken, "loss") != {}
    assert all(worst(tmp_path)[name] == worst(tmp_path / "unbroken")[name] for name in ("numbers", "losses", "steps"))


@pytest.mark.parametrize("event", ["on_step_end", "on_log", "on_evaluate"])
def test_a_log_that_a_crash_left_to_the_resume_has_the_sources(tmp_path, event):
    rows = Dataset.from_dict({"text": tiny.texts(24), "source": ["a", "b"] * 12})
    options = {"train_dataset": rows, "logging_steps": 3, "save_steps": 100}
    options |= {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 3}
    unbroken = tiny.trained(tiny.ours(tmp_path / "unbroken", **options))
    with pytest.raises(faults.Boom):
        tiny.ours(tmp_path, callbacks=[faults.At(event, 3, faults.boom)], **options).train()
    resumed = tiny.trained(tiny.ours(tmp_path, **options), resume_from_checkpoint=True)

    def curves(trainer):
        return [
            (row["step"], row.get("loss/a"), row.get("loss/b")) for row in trainer.state.log_history if "loss" in row
        ]

    assert curves(resumed) == curves(unbroken)
    assert all(map(all, curves(unbroken)))


def test_a_row_that_is_repeated_hundreds_of_times_between_logs_counts_each_time(tmp_path):
    rows = Dataset.from_dict({"text": [GARBAGE] * 400, "source": ["a"] * 400})
    options = {"train_dataset": rows, "per_device_train_batch_size": 16, "max_steps": 24, "logging_steps": 24}
    row = tiny.trained(tiny.ours(tmp_path, **options)).state.log_history[0]
    assert row["loss/a"] == pytest.approx(row["loss"], abs=1e-3)


class Refills(RobustSFTTrainer):
    """Its collator writes each batch into the same tensor, if that is set."""

    tensor = None

    def get_train_dataloader(self):
        def collate(rows):
            ids = torch.tensor([row["input_ids"][:5] for row in rows])
            ids = ids if self.tensor is None else self.tensor.copy_(ids)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

        return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=collate)


def test_a_collator_may_fill_the_same_tensor_again(tmp_path):
    def found(tensor):
        trainer = tiny.build(Refills, tmp_path, train_dataset=mixed(), max_steps=3, logging_steps=3)
        trainer.tensor = tensor
        return logged(tiny.trained(trainer), "loss"), worst(tmp_path)["numbers"], worst(tmp_path)["losses"]

    assert found(torch.zeros((2, 5), dtype=torch.long)) == found(None)
    assert len(worst(tmp_path)["losses"]) == 6


def test_a_loss_that_shows_no_rows_is_said_to_log_no_sources(tmp_path):
    class OfTheBody(RobustSFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return model.lm_head(model.model(inputs["input_ids"])[0]).square().mean()

    trainer = tiny.trained(tiny.build(OfTheBody, tmp_path, train_dataset=mixed(), max_steps=2))
    assert not logged(trainer, "loss")
    assert len(faults.events(tmp_path, "source_losses")) == 1


def test_the_high_losses_of_an_earlier_epoch_crowd_out_no_row():
    ranks = [Ranking(), Ranking()]
    for epoch, scale in enumerate((100, 1)):
        for key in range(1000):
            ranks[(key + epoch) % 2].add(Ranked(scale * (key * (epoch * 6 + 1) % 1000), epoch, key, None))
        ranks = [Ranking.merged(ranks), Ranking.merged(ranks)]
    assert [row.loss for row in ranks[0].worst()][:3] == [999, 998, 997]


def test_the_rows_of_a_trial_are_not_among_the_worst(tmp_path):
    tiny.ours(tmp_path, train_dataset=tiny.rows(4), fast_steps=True, max_steps=2).train()
    assert sorted(worst(tmp_path)["numbers"]) == [0, 1, 2, 3]
