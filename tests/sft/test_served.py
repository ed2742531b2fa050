import json
import logging

import pytest
import torch
from datasets import Dataset

from robust_trainer import DataError, PreflightError, RobustSFTTrainer
from tests import tiny
from tests.preflight.cases import needs
from tests.sft import chats
from tests.sft.chats import FORGETFUL, PLAIN, answer, call, reasoned, user

FIRST = "<|user|>q0.0<|end|>\n<|assistant|>[(r0)a0<|end|>\n]"
SECOND = "<|user|>q0.0<|end|>\n<|assistant|>a0<|end|>\n<|user|>q0.1<|end|>\n<|assistant|>[(r0)a1<|end|>\n]"
MARKED = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def served(folder, template, conversations, **more):
    return tiny.ours(folder, **chats.options(template, conversations, assistant_only_loss=True, **more))


@pytest.mark.versioned
@pytest.mark.contract
def test_a_conversation_is_one_row_of_its_step_with_each_answer_after_its_served_prompt(tmp_path, caplog):
    held_out = chats.table([reasoned(9)])
    trainer = served(tmp_path, FORGETFUL, [reasoned(0)], eval_dataset=held_out, max_steps=1)
    assert chats.batches(trainer) == [[FIRST, SECOND]]
    assert len(trainer.eval_dataset) == 2
    trainer.train()
    assert not [
        record for record in caplog.records if record.name == "robust_trainer" and record.levelno > logging.INFO
    ]


@pytest.mark.versioned
def test_a_template_that_keeps_its_history_gives_one_sequence_without_the_answers_of_weight_zero(tmp_path):
    turns = [user("a"), answer("b", weight=0), user("c"), answer("d", weight=1), user("e")]
    trainer = tiny.ours(tmp_path, **chats.options(PLAIN, [turns]))
    expected = "<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n<|assistant|>[d<|end|>\n]<|user|>e<|end|>\n"
    assert chats.batches(trainer) == [[expected]]


@pytest.mark.versioned
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_arguments_as_text_and_keys_that_arrow_padded_are_trained_as_they_were_meant(tmp_path, assistant_only_loss):
    arguments = [{"x": 1}, {"y": "z"}]
    for stored in (arguments, map(json.dumps, arguments)):
        rows = [[user("?"), call(one)] for one in stored]
        trainer = tiny.ours(tmp_path, **chats.options(PLAIN, rows, assistant_only_loss=assistant_only_loss))
        text = "".join(chats.batches(trainer)[0])
        assert 'run({"x": 1})' in text
        assert 'run({"y": "z"})' in text


def test_a_template_that_wants_arguments_as_text_gets_text(tmp_path):
    template = PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    for stored in ({"x": 1}, '{"x": 1}'):
        assert 'run({"x": 1})' in chats.batches(served(tmp_path, template, [[user("?"), call(stored)]]))[0][0]


@needs("assistant_only_loss")
@pytest.mark.versioned
@pytest.mark.parametrize("packing", [False, True])
def test_marks_that_are_right_keep_stocks_bits(tmp_path, packing):
    rows = [reasoned(number, 1 + number % 3) for number in range(8)]
    settings = {"assistant_only_loss": True, "max_steps": 2, "packing": packing}
    ours = tiny.trained(tiny.ours(tmp_path, **chats.options(MARKED, rows, accept_findings=["rows_leak"], **settings)))
    assert tiny.same_weights(ours, tiny.trained(tiny.stock(tmp_path, **chats.options(MARKED, rows, **settings))))


@needs("assistant_only_loss")
def test_marks_that_leave_whole_answers_out_are_followed(tmp_path):
    template = MARKED.replace("m.role == 'assistant'", "m.role == 'assistant' and loop.last")
    assert chats.batches(served(tmp_path, template, [reasoned(0)]))[0][0].count("[") == 1


@needs("assistant_only_loss")
def test_a_run_that_began_with_trls_masks_goes_on_with_them(tmp_path):
    template = MARKED.replace("{% generation %}", "{% generation %}{% if loop.last %}!{% endif %}")

    def build(make, folder):
        rows = [reasoned(number) for number in range(8)]
        return make(folder, **chats.options(template, rows, assistant_only_loss=True, max_steps=4, save_steps=2))

    stock = tiny.trained(build(tiny.stock, tmp_path / "stock"))
    resumed = tiny.trained(
        build(tiny.ours, tmp_path / "on"), resume_from_checkpoint=str(tmp_path / "stock/checkpoint-2")
    )
    assert tiny.same_weights(resumed, stock)
    fresh = tiny.trained(build(tiny.ours, tmp_path / "new"))
    assert not tiny.same_weights(fresh, stock)
    again = tiny.trained(
        build(tiny.ours, tmp_path / "again"), resume_from_checkpoint=str(tmp_path / "new/checkpoint-2")
    )
    assert tiny.same_weights(again, fresh)


@needs("completion_only_loss")
def test_the_update_is_that_of_a_plain_row_for_each_answer_with_fast_steps_and_in_a_stream(tmp_path):
    rows = [reasoned(number, 3) for number in range(2)]
    pairs = [{"prompt": turns[:at], "completion": [turns[at]]} for turns in rows for at in (1, 3, 5)]
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0}
    plain = chats.options(FORGETFUL, Dataset.from_list(pairs), per_device_train_batch_size=6, **step)
    expected = tiny.weights(tiny.trained(tiny.stock(tmp_path, **plain)))
    for given, more in [(rows, {"fast_steps": True}), (chats.table(rows).to_iterable_dataset(), {})]:
        torch.testing.assert_close(
            tiny.weights(tiny.trained(served(tmp_path, FORGETFUL, given, **step, **more))), expected
        )


def test_max_length_costs_a_conversation_only_the_answers_beyond_it_and_that_is_said(tmp_path, caplog):
    trainer = served(tmp_path, FORGETFUL, [reasoned(0)], max_length=20, max_steps=1)
    assert chats.batches(trainer) == [[FIRST]]
    trainer.train()
    assert "1 of 1 rows lose their end to max_length=20" in caplog.text


def test_a_subclass_prepares_first_and_a_collator_assigned_later_gets_every_sequence(tmp_path):
    class Team(RobustSFTTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return super()._prepare_dataset(dataset.map(lambda row: {"messages": reasoned(0)}), *args, **kwargs)

    trainer = tiny.build(
        Team, tmp_path, **chats.options(FORGETFUL, [reasoned(5)], assistant_only_loss=True, max_steps=1)
    )
    trainer.data_collator = trainer.data_collator.collator
    trainer.train()
    assert chats.batches(trainer) == [[FIRST, SECOND]]


def test_reasoning_that_the_prompt_has_closed_stops_the_run(tmp_path):
    template = FORGETFUL.replace("<|assistant|>{% endif %}", "<|assistant|>{% if not think %}(){% endif %}{% endif %}")
    with pytest.raises(PreflightError, match="answers with reasoning are trained without it"):
        served(tmp_path, template, [reasoned(0)]).train()
    thinking = chats.table([reasoned(0)], chat_template_kwargs=[{"think": True}])
    assert chats.batches(served(tmp_path, template, thinking)) == [[FIRST, SECOND]]


@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_a_row_that_the_template_refuses_is_left_out_and_named(tmp_path, caplog, assistant_only_loss):
    template = "{% if messages[0].content == 'q7.0' %}{{ raise_exception('No sevens') }}{% endif %}" + PLAIN
    settings = {"assistant_only_loss": assistant_only_loss, "max_steps": 1}
    rows = [reasoned(number, 1) for number in range(100)]
    trainer = tiny.trained(tiny.ours(tmp_path, **chats.options(template, rows, **settings)))
    assert len(trainer.train_dataset) == 99
    assert "row 7 (TemplateError: No sevens)" in caplog.text
    with pytest.raises(DataError, match=r"Over 1% of the 99 rows .* row 7 "):
        tiny.ours(tmp_path, **chats.options(template, rows[:99], **settings))


@needs("assistant_only_loss")
def test_an_accepted_finding_leaves_the_rows_to_trl(tmp_path):
    template = MARKED.replace("{% generation %}", "{% generation %}{% if loop.last %}!{% endif %}")
    assert len(chats.batches(served(tmp_path, template, [reasoned(0)], accept_findings=["not_as_served"]))[0]) == 1
    options = chats.options(PLAIN, [[user("?"), call('{"x": 1}')]], accept_findings=["calls_garbled"])
    assert "\\" in chats.batches(tiny.ours(tmp_path, **options))[0][0]


def test_a_loader_of_the_users_gets_every_sequence_or_the_run_stops(tmp_path):
    class Team(RobustSFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset.remove_columns(self.dropped), collate_fn=self.collate)

        def collate(self, rows):
            sizes.append(len(rows))
            return self.data_collator.collator(rows)

    sizes = []
    trainer = tiny.build(
        Team, tmp_path, **chats.options(FORGETFUL, [reasoned(0)], assistant_only_loss=True, max_steps=1)
    )
    trainer.dropped = []
    trainer.train()
    assert sizes == [2]
    trainer.dropped = ["earlier_ids"]
    with pytest.raises(PreflightError, match="Your loader drops the columns"):
        trainer.train()


@pytest.mark.versioned
def test_max_length_is_for_each_sequence_and_not_for_all_together(tmp_path):
    (texts,) = chats.batches(served(tmp_path, FORGETFUL, [reasoned(0, 5)], max_length=80))
    assert [text.partition("[")[2] for text in texts] == [f"(r0)a{number}<|end|>\n]" for number in range(5)]


def test_weights_in_rows_that_were_filtered_out_change_nothing(tmp_path):
    rows = chats.table([[user("a"), answer("b", weight=1)], [user("c"), answer("d", weight=0)]]).select([0, 0])
    assert chats.batches(tiny.ours(tmp_path, **chats.options(PLAIN, rows)))[0][0].startswith("[<|user|>")


@pytest.mark.parametrize("header", ["<|bot|>", "AI answer: ", "<|assistant|>Answer: "])
def test_no_header_of_an_answered_turn_is_trained_after_a_prompt_with_another(tmp_path, header):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}{header}{{% endif %}}"
    )
    trainer = served(tmp_path, template, [[user("q"), answer("yes")]])
    assert chats.batches(trainer) == [[f"<|user|>q<|end|>{header}[yes<|end|>]"]]


def test_the_summary_counts_every_sequence_of_each_source(tmp_path):
    options = chats.options(FORGETFUL, [reasoned(0), reasoned(1)], assistant_only_loss=True, max_steps=1)
    options["train_dataset"] = options["train_dataset"].add_column("source", ["one", "other"])
    tiny.ours(tmp_path, **options).train()
    assert "unchecked_sources" not in (tmp_path / "_robust/events.jsonl").read_text()
