"""Tiny trainers of each kind, as stock's and with the mixins, on any stack."""

import dataclasses
import inspect
from collections.abc import Callable

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from robust_trainer import RobustConfigMixin, RobustTrainerMixin
from tests import faults, tiny

ROWS = range(16)


def words(count, first=0):
    return " ".join(tiny.LETTERS[(first + place) % 26] for place in range(count))


def tokens(count, first=0):
    return [6 + (first + place) % 26 for place in range(count)]


def tokenizer():
    return tiny.tokenizer(bos_token="<bos>")


def bert(labels=3):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, max_position_embeddings=64, num_labels=labels, **shape)
    return transformers.BertForSequenceClassification(config)


def scorer(labels=1):
    return transformers.LlamaForSequenceClassification(tiny.model(num_labels=labels).config)


def t5():
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **shape)
    )


def _classifier(order):
    rows = [{"input_ids": tokens(3 + row % 4, row), "label": row % 3} for row in order]
    return rows, {"model": bert()}, {}


def _seq2seq(order):
    rows = [{"input_ids": tokens(3 + row % 4, row), "labels": tokens(2 + row % 3, row)} for row in order]
    return rows, {"model": t5(), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}, {}


def _pairs(order):
    return [{"prompt": words(2 + row % 5, row), "chosen": f" {words(3, row)}", "rejected": " z z"} for row in order]


def _dpo(order):
    return _pairs(order), {"model": tiny.model(), "ref_model": tiny.model()}, {"remove_unused_columns": False}


def _dpo_lora(order):
    return _pairs(order), {"model": tiny.model(), "peft_config": tiny.lora()}, {"remove_unused_columns": False}


def _kto(order):
    rows = [{"prompt": words(3, row), "completion": f" {words(2, row)}", "label": row % 2 == 0} for row in order]
    return rows, {"model": tiny.model(), "ref_model": tiny.model()}, {"remove_unused_columns": False}


def _reward(order):
    rows = [{"chosen": words(3 + row % 4, row), "rejected": words(2, row) + " z"} for row in order]
    if tiny.TRL < (0, 12):
        rows = [{f"{name}_{side}": ids for side in row for name, ids in tokenizer()(row[side]).items()} for row in rows]
    return rows, {"model": scorer()}, {"remove_unused_columns": False, "max_length": 32}


def by_length(completions, **_):
    return [float(len(set(completion))) for completion in completions]


def _grpo(order):
    rows = [{"prompt": words(3, row)} for row in order]
    settings = {"num_generations": 2, "max_completion_length": 4, "per_device_eval_batch_size": 2}
    return rows, {"model": tiny.model(), "reward_funcs": by_length}, settings


@dataclasses.dataclass
class Kind:
    """``parts`` gives the rows in some order, the trainer's arguments, and the config's."""

    library: object
    trainer: str
    config: str
    parts: Callable

    @property
    def stock(self):
        if not hasattr(self.library, self.trainer):
            pytest.skip(f"this trl has no {self.trainer}")
        return getattr(self.library, self.trainer)

    @property
    def stock_config(self):
        return getattr(self.library, self.config, transformers.TrainingArguments)

    @property
    def guarded(self):
        return type(f"Team{self.trainer}", (RobustTrainerMixin, self.stock), {})

    @property
    def guarded_config(self):
        """It is kept in this module, where a pickle finds it."""
        name = f"Team{self.config}"
        return globals().setdefault(name, type(name, (RobustConfigMixin, self.stock_config), {}))

    def build(self, trainer_class, folder, order=ROWS, **options):
        """Options that the trainer takes go to it, and the rest to the config, which is stock's if it has them."""
        takes = inspect.signature(self.stock.__init__).parameters
        rows, given, settings = self.parts(order)
        given |= {"train_dataset": Dataset.from_list(rows), "eval_dataset": Dataset.from_list(self.parts(range(4))[0])}
        given["processing_class" if "processing_class" in takes else "tokenizer"] = tokenizer()
        given |= {name: options.pop(name) for name in list(options) if name in takes}
        is_ours = options.keys() & RobustConfigMixin.__dataclass_fields__.keys()
        args = tiny.arguments(folder, self.guarded_config if is_ours else self.stock_config, **settings | options)
        transformers.set_seed(0)
        return trainer_class(given.pop("model"), args=args, **given)

    def ours(self, folder, **options):
        return self.build(self.guarded, folder, **options)

    def stocks(self, folder, **options):
        return self.build(self.stock, folder, **options)


CLASSIFIER = Kind(transformers, "Trainer", "TrainingArguments", _classifier)
SEQ2SEQ = Kind(transformers, "Seq2SeqTrainer", "Seq2SeqTrainingArguments", _seq2seq)
DPO = Kind(trl, "DPOTrainer", "DPOConfig", _dpo)
DPO_LORA = Kind(trl, "DPOTrainer", "DPOConfig", _dpo_lora)
KTO = Kind(trl, "KTOTrainer", "KTOConfig", _kto)
REWARD = Kind(trl, "RewardTrainer", "RewardConfig", _reward)
GRPO = Kind(trl, "GRPOTrainer", "GRPOConfig", _grpo)
KINDS = {
    "classifier": CLASSIFIER,
    "seq2seq": SEQ2SEQ,
    "dpo": DPO,
    "dpo_lora": DPO_LORA,
    "kto": KTO,
    "reward": REWARD,
    "grpo": GRPO,
}


def pausing(step):
    return [faults.At("on_step_end", step, faults.pause)]


def alarms(folder):
    """The kinds of the events that warn, but for that of a signal."""
    rows = faults.json_lines(folder / "_robust/events.jsonl")
    return [row.get("finding", row["kind"]) for row in rows if row["level"] != "info" and row["kind"] != "interrupted"]


def history(trainer):
    """What was logged, without the last row and the timings."""
    timings = ("time", "per_second", "interventions/")
    return [
        {name: value for name, value in row.items() if not any(word in name for word in timings)}
        for row in trainer.state.log_history[:-1]
    ]
