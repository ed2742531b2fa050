"""Data, and a way to examine stock's trainer, for the tests of this folder."""

import functools

import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing

from robust_trainer import preflight
from robust_trainer.findings import Policy
from robust_trainer.sft.checks import check_data
from robust_trainer.sft.source import Source
from tests import tiny


def needs(field):
    return pytest.mark.skipif(field not in tiny.STOCK_FIELDS, reason=f"this trl has no {field}")


def examine(trainer, source):
    return preflight.examine(trainer, [functools.partial(check_data, source)])


def judge(folder, **options):
    """Returns stock's trainer, untrained, and the findings on it."""
    options.setdefault("train_dataset", tiny.rows())
    trainer = tiny.stock(folder, **options)
    return trainer, examine(trainer, Source(options["train_dataset"], options.get("formatting_func")))


def alarms(found):
    return {note.name: note.policy.value for note in found.found if note.policy is not Policy.NOTE}


def unchecked(found):
    return [note.message for note in found.found if note.name.startswith("unchecked")]


def message(found, name):
    (note,) = [note for note in found.found if note.name == name]
    return note.message


def words(count, first=0):
    return " ".join(tiny.LETTERS[(first + i) % 26] for i in range(count))


def chat(question="a b", answer="c d", roles=("user", "assistant")):
    return [{"role": roles[0], "content": question}, {"role": roles[1], "content": answer}]


def chats(conversations, **columns):
    return Dataset.from_dict({"messages": conversations, **columns})


def tokenized(ids, labels=None):
    """Options for rows that are tokenized already. The oldest trl leaves only a torch dataset alone."""
    columns = {"input_ids": ids, "labels": labels or ids}
    if "dataset_kwargs" in tiny.STOCK_FIELDS:
        data, options = Dataset.from_dict(columns), {"dataset_kwargs": {"skip_prepare_dataset": True}}
    else:
        data, options = Table.from_dict(columns), {"dataset_text_field": "text"}
    return {"train_dataset": data, "data_collator": pad, **options}


class Table(Dataset, torch.utils.data.Dataset):
    pass


def pad(rows):
    def padded(lists, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(one) for one in lists], True, value)

    ids = [row["input_ids"] for row in rows]
    labels = [row.get("labels", row["input_ids"]) for row in rows]
    mask = padded([[1] * len(one) for one in ids], 0)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "labels": padded(labels, -100)}


def tokenizer_with_bos(**options):
    tokenizer = tiny.tokenizer(bos_token="<bos>", **options)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 3)])
    return tokenizer


def first_batch(trainer):
    return dict(next(iter(trainer.get_train_dataloader())))
