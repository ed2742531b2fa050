"""Preflight changes nothing: the weights are those of a run without it, whatever state the data code keeps."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from datasets import IterableDataset

from tests import tiny
from tests.preflight.cases import Source, examine

from .cases import alarms, judge, needs, pad, unchecked

GENERATOR = None
CALLS = 0


def noisy(rows, number):
    batch = pad(rows)
    batch["input_ids"][:, 0] = 6 + int(number) % 26
    return batch


class OwnGenerators:
    def __init__(self):
        self.python, self.numpy, self.torch = random.Random(1), np.random.default_rng(1), torch.Generator()

    def __call__(self, rows):
        drawn = torch.randint(99, (), generator=self.torch)
        return noisy(rows, self.python.randrange(99) + self.numpy.integers(99) + drawn)


def global_generators():
    return lambda rows: noisy(rows, random.randrange(99) + np.random.randint(99) + torch.randint(99, ()))


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def closure():
    count = counter()
    return lambda rows: noisy(rows, count())


def draw_from_the_module():
    global CALLS
    CALLS += 1
    return CALLS + GENERATOR.randrange(99)


def module_state():
    global GENERATOR, CALLS
    GENERATOR, CALLS = random.Random(1), 0

    class Collator:
        def __call__(self, rows):
            return noisy(rows, draw_from_the_module())

    return Collator()


def class_state():
    class Collator:
        calls = 0

        def __call__(self, rows):
            type(self).calls += 1
            return noisy(rows, self.calls)

    return Collator()


def default_argument():
    def collate(rows, seen=[]):  # noqa: B006
        seen.append(None)
        return noisy(rows, len(seen))

    return collate


def uncopyable():
    numbers = (number for number in itertools.count())
    return lambda rows: noisy(rows, next(numbers))


def same_as_stock(folder, options):
    """Returns the findings."""
    plain = tiny.trained(tiny.stock(folder, **options()))
    trainer, found = judge(folder, **options())
    assert tiny.same_weights(plain, tiny.trained(trainer))
    assert not alarms(found)
    return found


@pytest.mark.parametrize(
    "collator", [OwnGenerators, global_generators, closure, module_state, class_state, default_argument, uncopyable]
)
def test_a_collator_with_state(tmp_path, collator):
    found = same_as_stock(tmp_path, lambda: {"data_collator": collator(), "model": tiny.model(attention_dropout=0.1)})
    assert found.summary["rows_sampled"] == 24
    assert not unchecked(found)


class Drawn(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = random.Random(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"input_ids": [self.generator.randrange(6, 32), 7, 1]}


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, path):
        self.file = path.open()

    def __iter__(self):
        return map(json.loads, self.file)


def transformed():
    count = counter()
    return tiny.rows().with_transform(lambda rows: {"input_ids": [[6 + count() % 26, 7, 1] for _ in rows["text"]]})


def mapped_stream():
    count = counter()
    return tiny.rows().to_iterable_dataset().map(lambda _: {"input_ids": [6 + count() % 26, 7, 1]})


def generated_stream(path):
    def take_from_the_queue():
        while lines := path.read_text().splitlines(keepends=True):
            path.write_text("".join(lines[1:]))
            yield json.loads(lines[0])

    return IterableDataset.from_generator(take_from_the_queue)


@pytest.mark.parametrize(
    ("dataset", "sampled"),
    [
        (lambda _: Drawn(), 12),
        (lambda _: transformed(), 24),
        (lambda _: mapped_stream(), 24),
        (OneShot, None),
        (generated_stream, None),
    ],
    ids=["generator", "transform", "mapped stream", "open file", "queue"],
)
def test_a_dataset_with_state(tmp_path, dataset, sampled):
    runs = []
    for examined in (False, True):
        path = tmp_path / "queue"
        path.write_text("".join(json.dumps({"input_ids": [6 + i, 7, 1]}) + "\n" for i in range(20)))
        trainer = tiny.stock(tmp_path, data_collator=pad, remove_unused_columns=False)
        trainer.train_dataset = dataset(path)  # no constructor takes all of these on every stack
        if examined:
            found = examine(trainer, Source(trainer.train_dataset))
        runs.append(tiny.trained(trainer))
    assert tiny.same_weights(*runs)
    assert not alarms(found) and found.summary["rows_sampled"] == sampled


@needs("dataset_text_field")
def test_a_stream_that_is_formatted_as_it_is_read(tmp_path):
    def options():
        count = counter()

        def formatted(row):
            start = tiny.LETTERS[count() % 26]
            return f"{start} {row['text']}" if isinstance(row["text"], str) else [f"{start} {t}" for t in row["text"]]

        return {"train_dataset": tiny.rows().to_iterable_dataset(), "formatting_func": formatted}

    assert same_as_stock(tmp_path, options).summary["rows_sampled"] == 24


def test_a_collator_may_edit_its_rows_in_place(tmp_path):
    def collate(rows):
        for row in rows:
            row["input_ids"].append(1)
        return pad(rows)

    trainer = tiny.stock(tmp_path, data_collator=collate)
    trainer.train_dataset = [{"input_ids": [6, 7]} for _ in range(3000)]
    assert examine(trainer, Source()).summary["rows_sampled"]
    assert trainer.train_dataset == [{"input_ids": [6, 7]}] * 3000


def test_the_tokenizer_is_saved_as_it_would_have_been(tmp_path):
    tokenizer = tiny.tokenizer()

    def collate(rows):
        tokenizer.padding_side = "left"
        tokenizer(["a"], padding="max_length", truncation=True, max_length=5)
        return pad(rows)

    trainer = tiny.stock(tmp_path, tokenizer=tokenizer, data_collator=collate, max_length=8)
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side
    found = examine(trainer, Source(tiny.rows()))
    assert found.summary["rows_truncated"] and found.summary["rows_sampled"]
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side) == before


def test_a_collator_that_cannot_be_copied_still_proves_a_fault(tmp_path):
    _, found = judge(tmp_path, data_collator=uncopyable(), model=tiny.model(vocab_size=20), max_length=8)
    assert alarms(found) == {"token_ids": "stop", "answers_cut": "warn"}


@pytest.mark.parametrize("collator", [lambda rows: 1 / 0, lambda rows: (1, 2), lambda rows: {"input_ids": "x"}])
def test_a_collator_that_fails_or_is_unusual_is_left_to_training(tmp_path, collator):
    _, found = judge(tmp_path, data_collator=collator)
    assert unchecked(found) and not alarms(found)
