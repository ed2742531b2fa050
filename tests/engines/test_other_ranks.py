"""The same command on another number of ranks takes the same steps, and ends at stock's unbroken weights."""

import os
import shutil
import signal
import time
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from robust_trainer import CheckpointError, RobustSFTTrainer, RobustTrainerMixin
from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny
from tests.engines import moving
from tests.engines.engine import ENGINES, HAS_DEEPSPEED, held, needs, rank
from tests.engines.moving import assert_same_run, choices, table, trainer_for
from tests.engines.test_engines import launch
from tests.test_promises import FIXTURE, fixture_run

pytestmark = pytest.mark.engines

# Step 3 ends the first epoch with half of its rows, so that two of four ranks have none.
TWO_FOUR_ONE = [(2, 2), (4, 4), (1, 8)]
FOUR_ROWS_AT_ONCE = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
UNCHECKED = {"ours": {"disabled_guards": ["preflight"]}}  # It is most of a short launch. The other cases have it.


def ranks():
    return int(os.environ["WORLD_SIZE"])


def uneven_epochs():
    return table(18)


def by_hand():
    return {"gradient_accumulation_steps": 4 // ranks()}


def fast_mirrored_and_by_hand():
    ours = {"fast_steps": True, "checkpoint_mirror": Path("mirror").absolute().as_uri()}
    return uneven_epochs() | by_hand() | {"ours": ours}


def grouped_and_counted_by_each_rank():
    """The sampler's order depends on the config's sizes, and the gradient on which rows share a rank."""
    names = {"train_sampling_strategy": "group_by_length", "group_by_length": True}
    names |= {"average_tokens_across_devices": False}
    options = {name: value for name, value in names.items() if name in tiny.STOCK_FIELDS}
    return table(26) | options | {"max_steps": -1, "num_train_epochs": 2}


class Stock(transformers.Trainer):
    """Takes what ``tiny.build`` gives an ``SFTTrainer``."""

    def __init__(self, model, args, data_collator, callbacks=None, **_):
        super().__init__(model, args, data_collator, callbacks=callbacks)
        self.model_accepts_loss_kwargs = False


class Guarded(RobustTrainerMixin, Stock):
    pass


def a_mean_of_means_in_any_trainer():
    kinds = {tiny.stock: moving.of_class(Stock), tiny.ours: moving.of_class(Guarded)}
    return table(21) | FOUR_ROWS_AT_ONCE | {"kinds": kinds}


def ignoring_the_count(model):
    """As a classifier does, on the stacks where it takes ``**kwargs``."""

    def mean(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model.loss_function = mean
    return model


def in_any_trainer(**methods):
    def start(self, *args, **options):
        Stock.__init__(self, *args, **options)
        self.model_accepts_loss_kwargs = True

    stock = type("Trusting", (Stock,), {"__init__": start, **methods})
    ours = type("Guarded", (RobustTrainerMixin, stock), {})
    kinds = {tiny.stock: moving.of_class(stock), tiny.ours: moving.of_class(ours)}
    return table(21) | FOUR_ROWS_AT_ONCE | UNCHECKED | {"kinds": kinds, "max_grad_norm": 0.0}


def a_model_that_ignores_the_count():
    return in_any_trainer() | {"model": ignoring_the_count(tiny.model())}


def a_model_that_divides_by_the_count():
    return in_any_trainer()


def an_own_mean_over_rows_of_which_some_have_no_labels():
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss

    def without_some_labels(rows):
        batch = moving.collate(rows)
        batch["labels"][batch["input_ids"][:, 0] % 2 == 0] = -100
        return batch

    return in_any_trainer(compute_loss=compute_loss) | {"data_collator": without_some_labels}


def stream():
    return {"train_dataset": moving.Stream(19)}


def stream_on_every_rank():
    return stream() | by_hand() | UNCHECKED | {"accelerator_config": {"dispatch_batches": False}}


def stream_in_split_batches():
    return stream() | UNCHECKED | {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4}


def files_for_each_rank():
    rows = datasets.Dataset.from_list(moving.tokens(20)).to_iterable_dataset(num_shards=4)
    rows = rows.shuffle(seed=0, buffer_size=5)
    return UNCHECKED | {"train_dataset": rows, "accelerator_config": {"dispatch_batches": False}}


def unequal_files():
    """The second rank's share ends after step 2, and the first one's after step 4."""
    rows = datasets.Dataset.from_list(moving.tokens(24)).to_iterable_dataset(num_shards=3)
    return UNCHECKED | {"train_dataset": rows, "accelerator_config": {"dispatch_batches": False}}


def six_rows_a_step():
    return table(18) | UNCHECKED | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}


class OwnLoader(RobustSFTTrainer):
    def get_train_dataloader(self):
        sampler = torch.utils.data.DistributedSampler(self.train_dataset)
        return torch.utils.data.DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=self.data_collator)


def own_loader():
    return table(16) | UNCHECKED | {"kinds": {tiny.ours: moving.of_class(OwnLoader)}}


def own_loader_by_hand():
    return own_loader() | by_hand()


def meet_refusals(folder):
    with pytest.raises(CheckpointError, match=r"6 rows can't be divided.* steps: 1, 2, 3, 6\."):
        moving.go_on("ddp", folder / "six", six_rows_a_step, 2)
    with pytest.raises(CheckpointError, match="divides the rows.*batch_size=2 and gradient_accumulation_steps=1"):
        moving.go_on("ddp", folder / "own", own_loader, 2)
    moving.go_on("ddp", folder / "own", own_loader_by_hand, 2)
    with pytest.raises(CheckpointError, match="unequal numbers of batches"):
        moving.go_on("ddp", folder / "unequal-moved", unequal_files, 4)


def besides(engine, folder):
    """What else the ranks of each leg do, which saves launching them again."""
    if ranks() == 2:
        moving.go_on(engine, folder / "six", six_rows_a_step, 1)
        moving.go_on(engine, folder / "own", own_loader, 1)
        moving.go_on(engine, folder / "unequal-moved", unequal_files, 1)
        moving.leg(engine, folder, [unequal_files], [3, moving.STEPS], with_control=True, afterwards=None)
    if ranks() <= 2:
        fixture_run(folder / f"stored-{ranks()}").train(resume_from_checkpoint=True)
    if ranks() == 4:
        meet_refusals(folder)
    if ranks() == 4 and rank() == 0:  # The next machine has only the mirror.
        shutil.rmtree(folder / "fast_mirrored_and_by_hand/ours")


CASES = [fast_mirrored_and_by_hand, grouped_and_counted_by_each_rank, a_mean_of_means_in_any_trainer]
CASES += [a_model_that_ignores_the_count, a_model_that_divides_by_the_count]
CASES += [an_own_mean_over_rows_of_which_some_have_no_labels]
CASES += [stream, stream_on_every_rank, stream_in_split_batches, files_for_each_rank]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moved")
    for copy in ("stored-1", "stored-2"):
        shutil.copytree(FIXTURE, folder / copy)
    moving.move("ddp", folder, CASES, TWO_FOUR_ONE, besides)
    return folder


@needs("ddp", (5, 27))
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_from_two_ranks_to_four_to_one(moved, case):
    ours = moved / case / "ours"
    assert_same_run(ours, moved / case / "stock", by_rows="fast" not in case)  # Its passes join rows.
    assert choices(ours) == [(4, 2, 1), (1, 2, 4)]
    assert not faults.events(ours, "inexact_resume") and not faults.events(ours, "setting_changed")


@needs("ddp", (5, 27))
def test_ranks_whose_shares_of_a_stream_end_in_different_steps_resume_as_they_were(moved):
    assert_same_run(moved / "unequal_files/ours", moved / "unequal_files/stock")


@needs("ddp", (5, 27))
def test_a_checkpoint_of_release_0_1_goes_from_one_rank_to_two(moved):
    assert choices(moved / "stored-2") == [(2, 1, 1)]
    ends = [moving.weights_in(moved / copy / "checkpoint-6") for copy in ("stored-1", "stored-2")]
    torch.testing.assert_close(*ends)


@needs("ddp")
@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS >= (5, 27), reason="here a stream's end is a step's end")
def test_a_stream_that_ends_in_mid_step(tmp_path):
    moving.move("ddp", tmp_path, [stream], [(2, 2), (4, 8)])
    assert_same_run(tmp_path / "stream/ours", tmp_path / "stream/stock")


def roll_back_to_other_ranks(engine, folder):
    """Steps 4 and 5 are spoiled, and the only checkpoint before them is that of two ranks."""
    if ranks() != 4:
        return
    if rank() == 0:
        shutil.copytree(folder / "uneven_epochs/ours/checkpoint-2", folder / "rolled_back/checkpoint-2")
    torch.distributed.barrier()
    before = {}
    note = faults.At("on_step_begin", range(9), lambda state, **_: before.update({state.global_step: held(trainer)}))
    options = {"callbacks": [note, faults.At("on_step_end", 6, faults.pause)], "max_bad_steps": 2, "max_rollbacks": 1}
    trainer = trainer_for(tiny.ours, engine, folder / "rolled_back", uneven_epochs, **options)
    faults.poison_loss(trainer, [4, 5]).train(resume_from_checkpoint=True)
    assert torch.equal(before[5], before[2]) and not torch.equal(before[3], before[2])
    assert not torch.equal(held(trainer), before[2])


OLD_DEEPSPEED = HAS_DEEPSPEED and tiny.TRANSFORMERS < (5, 0)
SHARDED = [name for name in ENGINES if name in ("fsdp2-sharded", "zero2", "zero3")]
SHARDED = ["zero2"] if OLD_DEEPSPEED else SHARDED


@pytest.mark.parametrize("engine", SHARDED)
def test_shards_go_from_two_ranks_to_four_to_one(tmp_path, engine):
    afterwards = roll_back_to_other_ranks if engine.startswith("zero") else None
    moving.move(engine, tmp_path, [uneven_epochs], TWO_FOUR_ONE, afterwards)
    ours = tmp_path / "uneven_epochs/ours"
    assert_same_run(ours, tmp_path / "uneven_epochs/stock")
    assert [row["verdict"] for row in verify.survey(ours)] == ["verified"] * 3
    assert not (ours / "_robust/universal").exists()


def alone_with_an_adapter(folder):
    with pytest.raises(CheckpointError, match="needs two or more"):
        moving.go_on("fsdp1-lora", folder / "ours", uneven_epochs, 3)
    with pytest.raises(AssertionError, match="FSDP assumes"):
        trainer_for(tiny.stock, "fsdp1-lora", folder / "alone", uneven_epochs, max_steps=1).train()


@needs("fsdp1-lora")
def test_an_adapter_under_fsdp1_goes_to_any_ranks_but_one(tmp_path):
    moving.move("fsdp1-lora", tmp_path, [uneven_epochs], [(2, 6), (4, 8)])
    folder = tmp_path / "uneven_epochs"
    assert_same_run(folder / "ours", folder / "stock")
    assert processes.run_ranks(alone_with_an_adapter, folder, ranks=1) == [0]


@pytest.mark.skipif(not OLD_DEEPSPEED, reason="runs on another stack")
def test_a_conversion_that_deepspeed_gets_wrong_is_refused(tmp_path):
    """That of 0.15.4 knows only ZeRO-3's first group of parameters."""
    assert processes.run_ranks(moving.go_on, "zero3", tmp_path, uneven_epochs, 1) == [0, 0]
    assert processes.run_ranks(moving.go_on, "zero3", tmp_path, uneven_epochs, 2, ranks=1) == [1]
    error = faults.status(tmp_path)["error"]
    assert error["type"] == "CheckpointError" and "Resume on 2 ranks, or try a later DeepSpeed" in error["message"]
    assert [(row["step"], row["verdict"]) for row in verify.survey(tmp_path)] == [(1, "verified")]


def train_on_a_node(folder, is_doomed):
    def lose_the_node(**_):
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    if ranks() == 1 and not faults.checkpoints(folder):  # The other node is late. The agent restarts us when it comes.
        time.sleep(60)
    callbacks = [faults.At("on_substep_end", 3, lose_the_node)] * is_doomed
    trainer = trainer_for(tiny.ours, "ddp", folder, uneven_epochs, save_steps=2, callbacks=callbacks)
    moving.train_noting_rows(trainer, folder, resume_from_checkpoint=True)


@needs("ddp", (5, 27))
def test_the_elastic_agent_loses_a_node(moved, tmp_path):
    job = {"restarts": 3, "nodes": (1, 2), "ranks": 1, "port": processes.free_port()}
    job |= {"last_call_timeout": 1, "keep_alive_interval": 1, "keep_alive_max_attempt": 3}
    agents = [
        processes.start(launch, train_on_a_node, tmp_path, doomed, is_host=not doomed, **job) for doomed in (0, 1)
    ]
    assert processes.finish(*agents) == [0, -signal.SIGKILL]
    assert choices(tmp_path) == [(1, 2, 4)]
    assert_same_run(tmp_path, moved / "fast_mirrored_and_by_hand/stock")
