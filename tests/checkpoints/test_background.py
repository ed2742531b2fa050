"""``background_save`` keeps every promise of a foreground save."""

import collections
import dataclasses
import threading

import numpy as np
import psutil
import pytest
import torch

from robust_trainer import CheckpointError, RobustSFTTrainer
from tests import faults, tiny
from tests.checkpoints.test_save import by_metric, manifest, verdicts

MODELS = {
    "full": dict,
    "tied": lambda: {"model": tiny.model(tie_word_embeddings=True)},
    "lora": lambda: {"peft_config": tiny.lora(modules_to_save=["norm"])},
}


def hold_writes(trainer, action):
    """Calls ``action`` in whichever thread is about to write the weights."""
    save = trainer.model.save_pretrained
    trainer.model.save_pretrained = lambda *args, **kwargs: (action(str(args[0])), save(*args, **kwargs))
    return trainer


@pytest.mark.parametrize("model", MODELS)
def test_the_same_bytes_though_training_has_moved_on(tmp_path, model):
    moved_on = threading.Event()
    tiny.ours(tmp_path / "fore", save_steps=3, **MODELS[model]()).train()
    callbacks = [faults.At("on_step_end", 5, lambda **_: moved_on.set())]
    trainer = tiny.ours(tmp_path / "back", save_steps=3, background_save=True, callbacks=callbacks, **MODELS[model]())
    hold_writes(trainer, lambda _: moved_on.wait(60) or pytest.fail("training waited for the write")).train()
    for step in (3, 6):
        fore, back = (manifest(tmp_path / name, step)["files"] for name in ("fore", "back"))
        assert set(fore) == set(back)
        for name in {"model.safetensors", "adapter_model.safetensors", "optimizer.pt", "scheduler.pt"} & set(fore):
            assert fore[name] == back[name], name
    assert not faults.events(tmp_path / "back", "background_save")


def test_only_the_adapter_is_copied_with_its_own_buffers(tmp_path):
    """A quantized base keeps its weights, or their scales, outside its parameters."""
    model = tiny.model()
    model.model.layers[0].mlp.register_buffer("scales", torch.ones(8))
    model.model.norm.register_buffer("running_mean", torch.zeros(8))
    options = {"model": model, "peft_config": tiny.lora(modules_to_save=["model.norm"]), "max_steps": 1}
    trainer = tiny.ours(tmp_path, save_steps=1, background_save=True, **options)
    save = trainer.model.save_pretrained
    handed = {}

    def note_state(*args, state_dict, **kwargs):
        handed.update(state_dict)
        save(*args, state_dict=state_dict, **kwargs)

    trainer.model.save_pretrained = note_state
    trainer.train()
    live = trainer.model.state_dict()
    assert handed.keys() == live.keys()
    copied = {name for name in live if handed[name].data_ptr() != live[name].data_ptr()}
    trained = {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    assert copied == trained | {"base_model.model.model.norm.modules_to_save.default.running_mean"}


def test_the_best_model_is_loaded(tmp_path):
    stock = tiny.trained(tiny.stock(tmp_path / "stock", **by_metric(1, 2, 3, 4, 9, 1)))
    trainer = tiny.ours(tmp_path / "ours", background_save=True, save_total_limit=1, **by_metric(1, 2, 3, 4, 9, 1))
    assert tiny.same_weights(tiny.trained(trainer), stock)
    assert verdicts(tmp_path / "ours") == {5: "verified", 6: "verified"}


def failing(name, error):
    def action(folder):
        if folder.endswith(name):
            raise error

    return action


def test_a_failed_write_is_a_failed_save(tmp_path):
    hold_writes(tiny.ours(tmp_path, save_steps=2, background_save=True), failing("-4", OSError("full"))).train()
    assert verdicts(tmp_path) == {2: "verified", 6: "verified"}
    assert len(faults.events(tmp_path, "save_failed")) == 1
    with pytest.raises(CheckpointError, match="last save"):
        hold_writes(
            tiny.ours(tmp_path / "b", save_steps=2, background_save=True), failing("-6", OSError("full"))
        ).train()


def test_a_writers_own_error_surfaces_on_the_training_thread(tmp_path):
    with pytest.raises(faults.Boom):
        hold_writes(tiny.ours(tmp_path, save_steps=2, background_save=True), failing("-2", faults.Boom())).train()
    assert 2 not in faults.checkpoints(tmp_path)


class ReadsItsSave(RobustSFTTrainer):
    """Needs its files as soon as ``super()`` returns."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        assert torch.load(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/optimizer.pt")["state"]


@pytest.mark.parametrize("reason", ["_save_checkpoint", "on_save", "host memory"])
def test_it_falls_back_and_says_so_once(tmp_path, monkeypatch, reason):
    kind = ReadsItsSave if reason == "_save_checkpoint" else RobustSFTTrainer
    callbacks = [faults.At("on_save", 2, lambda **_: (tmp_path / "checkpoint-2/optimizer.pt").stat())]
    if reason == "host memory":
        nearly_full = psutil.virtual_memory()._replace(available=9)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: nearly_full)
    tiny.build(kind, tmp_path, save_steps=2, background_save=True, callbacks=callbacks * (reason == "on_save")).train()
    (notice,) = faults.events(tmp_path, "background_save")
    assert reason in notice["message"]
    assert set(verdicts(tmp_path).values()) == {"verified"}


Pair = collections.namedtuple("Pair", ["fast", "slow"])


class Averages(list):
    """A list of a class of its own."""


class Tagged(torch.Tensor):
    """A tensor of a class of its own."""


@dataclasses.dataclass
class Moments:
    """An object that holds a tensor."""

    first: torch.Tensor


class KeepsEverything(torch.optim.SGD):
    """Keeps its number of steps in every kind of container, and updates each in place."""

    def __init__(self, parameters, extra=None):
        super().__init__(parameters, lr=0.1)
        self.counters = [torch.zeros(2) for _ in range(8)]
        tagged = self.counters[7].as_subclass(Tagged)
        tagged.steps = []
        self.kept = {
            "tuple": (self.counters[0], self.counters[0][1:]),
            "namedtuple": Pair(self.counters[1], None),
            "deque": collections.deque([self.counters[2]], maxlen=2),
            "list": Averages([self.counters[3]]),
            "defaultdict": collections.defaultdict(list, first=self.counters[4]),
            "dataclass": Moments(self.counters[5]),
            "array": self.counters[6].numpy(),
            "subclass": tagged,
            "set": set(),
            "sparse": torch.ones(2).to_sparse(),
            "extra": extra,
        }

    def step(self, closure=None):
        for counter in self.counters:
            counter.add_(1)
        self.kept["set"].add(len(self.kept["set"]))
        self.kept["subclass"].steps.append(None)
        self.kept["sparse"].mul_(2)
        return super().step(closure)

    def state_dict(self):
        has_stepped = bool(self.kept["set"])  # accelerate rebuilds the first state, and fails on a defaultdict.
        return {**super().state_dict(), "kept": self.kept if has_stepped else None}


def test_state_in_any_container_is_saved_as_of_its_step(tmp_path):
    moved_on = threading.Event()
    model = tiny.model()
    options = {"model": model, "optimizers": (KeepsEverything(model.parameters()), None), "save_steps": 3}
    callbacks = [faults.At("on_step_end", 5, lambda **_: moved_on.set())]
    trainer = tiny.ours(tmp_path, background_save=True, callbacks=callbacks, **options)
    hold_writes(trainer, lambda _: moved_on.wait(60) or pytest.fail("training waited for the write")).train()
    kept = torch.load(tmp_path / "checkpoint-3/optimizer.pt", weights_only=False)["kept"]
    counters = [kept["tuple"][0], kept["namedtuple"].fast, kept["deque"][0], kept["list"][0]]
    counters += [kept["defaultdict"]["first"], kept["dataclass"].first, kept["array"], kept["subclass"]]
    assert [counter.tolist() for counter in counters] == [[3, 3]] * 8
    assert (len(kept["set"]), len(kept["subclass"].steps), kept["sparse"].to_dense().tolist()) == (3, 3, [8, 8])
    assert [type(kept[name]) for name in ("list", "array", "subclass")] == [Averages, np.ndarray, Tagged]
    assert (kept["defaultdict"].default_factory, kept["deque"].maxlen) == (list, 2)
    assert kept["tuple"][1].data_ptr() == kept["tuple"][0][1:].data_ptr()
    assert not faults.events(tmp_path, "background_save")


class WriteOnly:
    """Can be pickled, and not rebuilt."""

    def __reduce__(self):
        return int, ("not a number",)


def test_a_state_that_cannot_be_copied_is_written_in_the_foreground(tmp_path):
    threads = []
    model = tiny.model()
    optimizer = KeepsEverything(model.parameters(), extra=WriteOnly())
    trainer = tiny.ours(tmp_path, model=model, optimizers=(optimizer, None), save_steps=3, background_save=True)
    hold_writes(trainer, lambda _: threads.append(threading.current_thread())).train()
    assert threads == [threading.current_thread()] * 2
    (notice,) = faults.events(tmp_path, "background_save")
    assert "the optimizer's state can't be copied" in notice["message"]
    assert verdicts(tmp_path) == {3: "verified", 6: "verified"}
    assert b"not a number" in (tmp_path / "checkpoint-3/optimizer.pt").read_bytes()
