import dataclasses
import json
import pickle
import random

import pytest
import torch
import transformers
from datasets import Dataset

import robust_trainer
from robust_trainer import ConfigError, DataCollatorForCompletionOnlyLM, RobustSFTConfig
from robust_trainer.compat import constructor
from robust_trainer.compat.adapter import TrainerAdapter
from tests import faults, tiny

pytestmark = pytest.mark.contract

CONFIGS = [transformers.TrainingArguments, tiny.STOCK_CONFIG, RobustSFTConfig]
PAIRS = {"q": ["a b", "c", "d e f"], "r": ["x", "y z", "w"]}
USER, REPLY = {"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}
LABELLED = ("input_ids", "labels")
OLD_TRL = tiny.TRL < (0, 15)


@dataclasses.dataclass
class TeamArguments(transformers.TrainingArguments):
    squad: str = "search"
    eos_token: str | None = None

    def badge(self):
        return self.squad.upper()


@pytest.fixture
def build(tmp_path):
    def build(args=None, **given):
        if "processing_class" not in given:
            given.setdefault("tokenizer", tiny.tokenizer())
        if not isinstance(args, transformers.TrainingArguments):
            args = tiny.arguments(tmp_path, RobustSFTConfig, **(args or {}))
        given = {"model": tiny.model(), "train_dataset": tiny.rows(), **given}
        return robust_trainer.RobustSFTTrainer(args=args, **given)

    return build


def texts(dataset):
    """Without the final EOS, which only newer trl appends."""
    words = tiny.tokenizer()
    return [" ".join(words.convert_ids_to_tokens(row["input_ids"])).removesuffix(" <eos>") for row in dataset]


def longest(trainer):
    """In the batches, as some trl releases cut only there."""
    rows, collator = TrainerAdapter(trainer).without_unused_columns()
    return max(collator([row])["input_ids"].shape[1] for row in rows)


def per_row(row):
    return f"{row['q']} <assistant> {row['r']}"


def by_addition(row):
    return row["q"] + " <assistant> " + row["r"]


def batched(rows):
    return [f"{rows['q'][i]} <assistant> {rows['r'][i]}" for i in range(len(rows["q"]))]


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(("words", "length"), [("tokenizer", "max_seq_length"), ("processing_class", "max_length")])
def test_old_and_new_spellings_with_any_config(build, tmp_path, kind, words, length):
    data = tiny.rows().rename_column("text", "body")
    given = {words: tiny.tokenizer(), length: 5, "dataset_text_field": "body", "dataset_num_proc": None}
    trainer = build(tiny.arguments(tmp_path, kind), train_dataset=data, **given)
    assert (longest(trainer), trainer.args.learning_rate) == (5, 1e-2)


def test_an_argument_wins_over_the_config(build):
    assert longest(build({"max_length": 8}, max_seq_length=5)) == 5
    assert longest(build({"max_seq_length": 5}, max_length=8)) == 8


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("name", ["max_seq_length", "max_length"])
def test_a_spelling_set_on_a_built_config_is_honoured(build, tmp_path, kind, name):
    args = tiny.arguments(tmp_path, kind)
    setattr(args, name, 5)
    args.warmup_ratio = 0.5
    trainer = build(args)
    assert (longest(trainer), trainer.args.get_warmup_steps(10)) == (5, 5)


def test_no_max_length_means_no_truncation(build):
    data = Dataset.from_dict({"text": ["a " * 1499 + "<eos>"]})
    assert longest(build(train_dataset=data)) == 1024 or tiny.TRL == (0, 9)  # which forgets its own default
    assert longest(build({"max_length": None}, train_dataset=data)) == 1500
    assert longest(build(train_dataset=data, max_length=None)) == 1500


def test_a_2024_call_cuts_rows_for_any_collator(build):
    collator = transformers.DataCollatorWithPadding(tiny.tokenizer())
    assert longest(build(max_seq_length=5, data_collator=collator)) == 5


@pytest.mark.skipif("padding_free" not in tiny.STOCK_FIELDS, reason="this trl lacks it")
def test_padding_free_rows_are_cut_to_max_length(build):
    trainer = build({"padding_free": True, "max_length": 5}, processing_class=tiny.tokenizer())
    assert (longest(trainer), trainer.args.max_length) == (5, 5)


def first_batch(trainer):
    rows, collator = TrainerAdapter(trainer).without_unused_columns()
    batch = collator(list(rows))
    words = trainer.processing_class
    return [[" ".join(words.convert_ids_to_tokens(row[row != -100])) for row in batch[name]] for name in LABELLED]


@pytest.mark.parametrize(
    ("rows", "tokens", "trained"),
    [
        (
            {"prompt": ["a b ", "c "], "completion": ["x", "y z w v u"]},
            ["a b x <eos> <pad> <pad>", "c y z w v u"],
            ["x <eos>", "y z w v u"],
        ),
        ({"prompt": [[USER]], "completion": [[REPLY]]}, ["<user> a b <eos> <assistant> c"], ["c"]),
        ({"input_ids": [[6, 7, 8]], "completion_mask": [[0, 1, 1]]}, ["a b c"], ["b c"]),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_completion_only_loss_works_on_every_stack(build, rows, tokens, trained, streamed):
    if not isinstance(rows.get("prompt", [""])[0], str) and (0, 18) < tiny.TRL < (0, 24):
        trained = ["<assistant> c"]  # These render the prompt without the start of the answer's turn.
    words, data = tiny.tokenizer(), Dataset.from_dict(rows)
    data = data.to_iterable_dataset() if streamed else data
    trainer = build({"completion_only_loss": True, "max_length": 6}, train_dataset=data, processing_class=words)
    assert first_batch(trainer) == [tokens, trained]


def test_completion_only_loss_trains_and_raises_no_alarm(build, tmp_path):
    data, words = (
        Dataset.from_dict({"prompt": ["a b "] * 4, "completion": ["x y"] * 4}),
        tiny.tokenizer(chat_template=None),
    )
    options = {"completion_only_loss": True, "max_steps": 1}
    held = Dataset.from_dict({"prompt": ["a c "] * 2, "completion": ["x z"] * 2})
    trainer = tiny.trained(build(options, train_dataset=data, eval_dataset=held, processing_class=words))
    assert trainer.evaluate()["eval_loss"] > 0
    assert not [row for row in faults.json_lines(tmp_path / "_robust/events.jsonl") if row["level"] == "warning"]


@pytest.mark.skipif("completion_only_loss" in tiny.STOCK_FIELDS, reason="this trl has it")
def test_our_completion_only_loss_is_refused_with_packing(build):
    data = Dataset.from_dict({"prompt": ["a"], "completion": ["b"]})
    with pytest.raises(ConfigError, match="completion_only_loss with packing.*leave packing unset"):
        build({"completion_only_loss": True, "packing": True, "max_length": 8}, train_dataset=data)


def test_eos_token_and_pad_token_work_on_every_stack(build):
    data = Dataset.from_dict({"prompt": ["a ", "b c "], "completion": ["x ", "y "]})
    options = {"completion_only_loss": True, "eos_token": "<bos>", "pad_token": "<unk>"}
    trainer = build(options, train_dataset=data, processing_class=tiny.tokenizer())
    assert first_batch(trainer)[0] == ["a x <bos> <unk>", "b c y <bos>"]


@pytest.mark.skipif("pad_token" in tiny.STOCK_FIELDS, reason="this trl has it")
def test_padding_with_eos_keeps_the_real_one_among_the_labels(build):
    data, words = Dataset.from_dict({"text": ["a <eos>", "b c <eos>"]}), tiny.tokenizer()
    trainer = build({"pad_token": "<eos>"}, train_dataset=data, processing_class=words)
    assert first_batch(trainer)[1] == ["a <eos>", "b c <eos>"]


@pytest.mark.skipif("eos_token" in tiny.STOCK_FIELDS, reason="this trl has it")
def test_a_special_token_outside_the_vocabulary_is_refused(build):
    with pytest.raises(ConfigError, match="eos_token='<end>' is not in the tokenizer's vocabulary"):
        build({"eos_token": "<end>"})


@pytest.mark.skipif("packing_strategy" not in tiny.STOCK_FIELDS, reason="this trl packs in one way")
@pytest.mark.parametrize("name", ["bfd", "ffd"])
def test_best_fit_packing_has_two_names(build, name):
    trainer = build({"packing": True, "packing_strategy": name, "max_length": 16})
    assert len(trainer.train_dataset) == len(build({"packing": True, "max_length": 16}).train_dataset) < 24


def test_a_subclass_of_training_arguments_keeps_what_is_its_own(build, tmp_path):
    args = TeamArguments(str(tmp_path), use_cpu=True, report_to=[], squad="ads")
    kept = build(args, max_seq_length=5).args
    for one in (kept, pickle.loads(pickle.dumps(kept)), dataclasses.replace(kept, seed=1)):
        assert isinstance(one, TeamArguments)
        assert (one.badge(), one.learning_rate, one.to_dict()["squad"]) == ("ADS", 5e-5, "ads")


def test_positions_and_a_missing_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = constructor.translate((tiny.model(), None, None, tiny.rows(), None, tiny.tokenizer()), {})
    assert type(call.config) is tiny.STOCK_CONFIG and call.kwargs["args"] is call.config
    assert len(call.kwargs["train_dataset"]) == 24


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_seq_lenght": 5}, "Did you mean 'max_seq_length'"),
        ({"learning_rate": 1}, "field of the config"),
        ({"tokenizer": tiny.tokenizer(), "processing_class": tiny.tokenizer()}, "one argument"),
        ({"packing": True, "max_length": None}, "length to pack to"),
        (
            {"packing": True, "data_collator": DataCollatorForCompletionOnlyLM("a", tokenizer=tiny.tokenizer())},
            "packing",
        ),
        (
            {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})} if OLD_TRL else {"model_init": tiny.model},
            "trl 0.1[26] has it",
        ),
    ],
)
def test_bad_arguments_are_refused(build, given, message):
    with pytest.raises(ConfigError, match=message):
        build(**given)


@pytest.mark.parametrize("name", ["dtype", "torch_dtype"])
def test_a_model_given_by_name_loads_in_either_dtype_spelling(build, tmp_path, name):
    tiny.model().save_pretrained(tmp_path / "base")
    trainer = build(model=str(tmp_path / "base"), model_init_kwargs={name: "bfloat16"}, quantization_config=None)
    assert trainer.model.dtype == torch.bfloat16


def test_quantization_reaches_the_loader(tmp_path):
    wanted = transformers.BitsAndBytesConfig.__new__(transformers.BitsAndBytesConfig)
    call = constructor.translate(("name", tiny.arguments(tmp_path)), {"quantization_config": wanted})
    options = call.kwargs.get("model_init_kwargs") or getattr(call.config, "model_init_kwargs", None) or call.kwargs
    assert options["quantization_config"] is wanted


@pytest.mark.parametrize("function", [per_row, by_addition, batched])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_formatting_func_works_per_row_or_batched(build, function, streamed):
    data = Dataset.from_dict(PAIRS)
    train = data.to_iterable_dataset() if streamed else data
    trainer = build(train_dataset=train, eval_dataset={"held": data}, formatting_func=function)
    expected = ["a b <assistant> x", "c <assistant> y z", "d e f <assistant> w"]
    assert texts(trainer.train_dataset) == texts(trainer.eval_dataset["held"]) == expected


@pytest.mark.parametrize("function", [per_row, batched])
def test_a_formatting_func_works_with_packing(build, function):
    given = {"train_dataset": Dataset.from_dict(PAIRS), "formatting_func": function, "max_seq_length": 16}
    (packed,) = texts(build(packing=True, **given).train_dataset)
    expected = ["a b <assistant> x", "c <assistant> y z", "d e f <assistant> w"]
    assert sorted(packed.split(" <eos> ")) == ([" ".join(expected)] if tiny.TRL == (0, 15) else expected)  # No EOS.


def test_a_formatting_func_may_read_prompt_and_completion(build):
    data = Dataset.from_dict({"prompt": ["a"], "completion": ["b"]})
    trainer = build(train_dataset=data, formatting_func=lambda rows: [f"{p} x" for p in rows["prompt"]])
    assert texts(trainer.train_dataset) == ["a x"]


def test_trying_a_formatting_func_draws_nothing(tmp_path):
    given = {"train_dataset": tiny.rows(), "tokenizer": tiny.tokenizer(), "args": tiny.arguments(tmp_path)}
    before = random.getstate()
    constructor.translate((), {**given, "formatting_func": lambda row: random.choice("ab")})
    assert random.getstate() == before


def test_a_formatting_func_that_fails_raises_its_own_error(build):
    with pytest.raises(KeyError, match="absent"):
        build(formatting_func=lambda row: row["absent"])


def test_tokenised_rows_are_taken_as_they_are(build):
    data = Dataset.from_dict({"input_ids": [[6, 7, 8], [9, 10]]})
    assert texts(build(train_dataset=data).train_dataset) == ["a b c", "d e"]


def test_conversational_prompts_are_formatted(build, caplog):
    trainer = build(train_dataset=Dataset.from_list([{"prompt": [USER], "completion": [REPLY]}]))
    assert texts(trainer.train_dataset) == ["<user> a b <eos> <assistant> c"]
    assert ("prompts will be trained on" in caplog.text) == ("completion_only_loss" not in tiny.STOCK_FIELDS)


@pytest.mark.skipif(not OLD_TRL, reason="there it is the default")
def test_chats_pass_over_a_text_field_of_todays_default(build):
    data = Dataset.from_list([{"messages": [USER, REPLY]}])
    named, unnamed = build(train_dataset=data, dataset_text_field="text"), build(train_dataset=data)
    assert named.train_dataset[0]["input_ids"] == unnamed.train_dataset[0]["input_ids"]


@pytest.mark.parametrize("row", [{"prompt": "a b", "completion": "c"}, {"messages": [USER, REPLY]}])
def test_a_2024_call_gets_the_tokens_of_2024_from_chats(build, row):
    words = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE + "z")
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=words)
    trainer = build(train_dataset=Dataset.from_list([row]), tokenizer=words, data_collator=collator)
    assert trainer.train_dataset[0]["input_ids"] == words("<user> a b <eos> <assistant> c <eos> z")["input_ids"]


@pytest.mark.skipif(not OLD_TRL, reason="newer trl formats these itself")
@pytest.mark.parametrize("encode", [list, json.dumps])
def test_tools_and_their_calls_reach_the_template(build, encode):
    template = (
        "{% for tool in tools %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
        "{{ m.tool_calls[0].function.name if 'tool_calls' in m else m.content }} {% endfor %}"
    )
    tool = {"type": "function", "function": {"name": "t"}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "u"}}]}
    data = Dataset.from_list([{"messages": [USER, call], "tools": encode([tool])}])
    trainer = build(train_dataset=data, tokenizer=tiny.tokenizer(chat_template=template))
    assert texts(trainer.train_dataset) == ["t a b u"]


def test_tensorboard_writes_to_logging_dir(build, tmp_path):
    build({"logging_dir": str(tmp_path / "board"), "report_to": ["tensorboard"], "max_steps": 1}).train()
    assert list((tmp_path / "board").glob("events.*"))
