"""A save, from start to commit: stock's own code fills a staging folder, and every rank agrees on the outcome."""

import contextlib
import io
import logging
import math
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException

from ..compat import engines, seams
from ..compat.overrides import Call, installed_call, is_overridden
from ..context import Context
from ..errors import CheckpointError
from ..ranks import agreed
from ..record.files import FORMAT_VERSION
from . import manifest, verify, weights
from .background import SAVE_METHODS, Snapshot
from .best import Best
from .folder import Lineage, RunFolder, step_of
from .seal import Seal

MAX_FAILED_SAVES = 3
# A full disk comes as any of these, depending on the library that met it.
WRITE_ERRORS = (OSError, RuntimeError, SafetensorError, CheckpointException)


class _SaveFailed(Exception):
    """Raised on every rank, with the first rank's reason."""


@dataclass
class _Save:
    name: str
    step: int
    scheduled: bool
    seconds: float = 0.0
    landed: bool = False
    jobs: list[Callable[[], Any]] = field(default_factory=list)
    proof: dict[str, Any] = field(default_factory=dict)


class Saver:
    def __init__(self, context: Context, lineage: Lineage, settings: dict[str, Any], last_step: int | None) -> None:
        self._context = context
        self._trainer, self._ranks, self._events = context.trainer, context.ranks, context.events
        self._folder = RunFolder(context.run_dir)
        self._lineage = lineage
        self._settings = settings
        self._snapshot = Snapshot(self._trainer) if context.options.background_save else None
        self._scheduled = True
        self._writing: _Save | None = None
        self._seal: Seal | None = None
        self._seals = 0
        self._failures = 0
        self._failure = ""
        self._committed_step = last_step
        self._last_attempt = time.monotonic()
        self.unsealed: _Save | None = None
        self.last_step = last_step
        self.best = Best(self._trainer, self._folder)
        self._sealed_best: dict[str, Any] = {}
        self.non_finite: str | None = None

    def attach(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(seams.around(self._trainer, "_save_checkpoint", self._save))
        stack.enter_context(seams.around(self._trainer, "_write_checkpoint", self._stage))
        stack.enter_context(seams.around(self._trainer.callback_handler, "on_save", self._on_save))

    def estimate(self) -> int:
        inventory = self._trainer._inventory
        return inventory.saved_bytes + (0 if self._trainer.args.save_only_model else 8 * inventory.trainable_count)

    def warn_if_no_room(self) -> None:
        needed, free = self.estimate(), shutil.disk_usage(self._folder.path).free if self._ranks.is_owner else math.inf
        if needed > free:
            self._events.once(
                "disk_space",
                f"A checkpoint takes about {needed / 1e9:.2g} GB, but {self._folder.path} has {free / 1e9:.2g} GB "
                "free. Free some space before the first save, or choose another output_dir.",
            )

    def is_due_by_clock(self) -> bool:
        minutes = self._context.options.save_every_minutes
        return minutes is not None and time.monotonic() - self._last_attempt >= 60 * minutes

    def bytes_written(self) -> int:
        """Grows while a long save is making progress."""
        save = self._writing
        with contextlib.suppress(OSError):
            if save is not None or self._seal is not None:
                places = [self._folder.staging, *([self._folder.path / save.name] if save else [])]
                return sum(sum(manifest.sizes(place).values()) for place in places)
        return 0

    def save_now(self, trial: Any) -> None:
        """A save that stock wouldn't make, which therefore has no say in the choice of the best model."""
        trainer = self._trainer
        with seams.assigned(self, "_scheduled", False):
            values = {"model": trainer.model_wrapped, "trial": trial, "metrics": None}
            installed_call("_save_checkpoint", values).to(trainer._save_checkpoint)
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _on_save(self, on_save: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.last_step == state.global_step:
            return on_save(args, state, control, **kwargs)
        control.should_save = False  # There is no folder to tell the callbacks about.
        return control

    def _save(self, save_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Outside any override, so that one which never calls ``super()`` is committed and checked all the same."""
        trainer, started = self._trainer, time.monotonic()
        state, call = trainer.state, Call("_save_checkpoint", args, kwargs)
        self.join()
        self.non_finite = self._ranks.first(weights.first_non_finite(weights.trainable(trainer.model)))
        if self.non_finite:
            return
        if (metrics := call.values.get("metrics")) and not self.best.can_rank(metrics):
            call = call.changed("metrics", None)
        save = self.unsealed or _Save(f"checkpoint-{state.global_step}", state.global_step, self._scheduled)
        self.unsealed = None
        try:
            with seams.assigned(self, "_writing", save):
                self._together(lambda: self._begin(save))
                self._together(lambda: self._write(save, lambda: call.to(save_checkpoint)))
            save.landed = True
        except _SaveFailed as failure:
            save.landed = False
            self._fail(save.name, str(failure), time.monotonic() - started)
        finally:  # An override's own bug after super() is no reason to lose the checkpoint.
            self._last_attempt = time.monotonic()
            if save.landed:
                save.seconds, self.unsealed, self.last_step = time.monotonic() - started, save, save.step
                self.best.last_scheduled = save.step if save.scheduled else self.best.last_scheduled
            else:
                self._forget_best(save.step)
                if self._ranks.is_owner:
                    self._folder.abandon(save.name)

    def _forget_best(self, unsaved_step: int) -> None:
        if unsaved_step != self._committed_step:  # Or the earlier save of that step still stands.
            self.best.forget(unsaved_step)

    def _together(self, work: Callable[[], Any]) -> None:
        reason = None
        try:
            work()
        except WRITE_ERRORS as error:
            where = f"rank {self._ranks.rank}: " if self._ranks.size > 1 else ""
            reason = f"{where}{type(error).__name__}: {error}"
        if reason := self._ranks.first(reason):
            raise _SaveFailed(reason)

    def _begin(self, save: _Save) -> None:
        if self._ranks.is_owner and not save.landed and (moved_to := self._folder.begin(save.name, self._lineage)):
            message = f"{save.name} of an earlier run was in the way, and is now in {moved_to}. Delete it if unneeded."
            self._events.report("moved_aside", message, checkpoint=save.name, moved_to=str(moved_to))
            self._context.status.write(run=self._lineage.as_json())

    def _write(self, save: _Save, save_checkpoint: Callable[[], Any]) -> None:
        trainer = self._trainer
        is_plain = engines.engine_name(trainer) == "plain"
        try:
            with engines.every_node_writes(trainer):
                save_checkpoint()
        finally:  # Afterwards, when FSDP has sharded its parameters again.
            save.proof = {
                "weights": {} if trainer.is_deepspeed_enabled else weights.probe(trainer.model),
                "optimizer_states": len(engines.innermost(trainer.optimizer).state),
                "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
            }
        if self._ranks.is_owner and not save.jobs:
            self._check_complete(self._folder.path / save.name)
        if self._ranks.is_owner and is_plain:
            folder = (self._folder.staging if save.jobs else self._folder.path) / save.name
            if folder.is_dir():
                trainer._inventory.save_extras(trainer.model, folder)

    def _check_complete(self, folder: Path) -> None:
        inventory = self._trainer._inventory
        if problem := inventory.missing_from(folder):
            raise RuntimeError(problem)
        is_stocks = not any(is_overridden(self._trainer, method) for method in SAVE_METHODS)
        if is_stocks and not verify.has_weights(folder):  # An override may have a format of its own.
            raise RuntimeError("no weights were written")
        if left_out := inventory.beyond_adapter and inventory.unsaved_by_peft(folder):
            self._events.once(
                "unsaved_weights",
                f"{len(left_out)} trainable tensors, among them {left_out[0]}, are no part of the adapter, so a saved "
                "adapter lacks what they learn. Name their modules in the PEFT config's modules_to_save.",
            )

    def _stage(self, write_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Inside any override, which so finds ``checkpoint-N`` in place when ``super()`` returns."""
        save, trainer = self._writing, self._trainer
        if save is None:
            return write_checkpoint(*args, **kwargs)
        staged = self._folder.staging / save.name

        def write() -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(engines.write_errors_postponed(trainer, WRITE_ERRORS))
                stack.enter_context(seams.around(trainer, "_get_output_dir", lambda *_, **__: str(staged.parent)))
                stack.enter_context(seams.around(trainer, "_push_from_checkpoint", seams.ignore))
                stack.enter_context(self.best.corrected(save.name, save.scheduled))
                if self._snapshot is not None and self._ranks.is_owner and self._may_defer(self._snapshot):
                    stack.enter_context(self._snapshot.deferring(staged, save.jobs))
                write_checkpoint(*args, **kwargs)

        self._together(write)
        self._together(lambda: self._folder.land(save.name) if self._ranks.is_owner and not save.jobs else None)
        save.landed = True

    def _may_defer(self, snapshot: Snapshot) -> bool:
        if obstacle := snapshot.obstacle(self.estimate()):
            self._events.once("background_save", f"Checkpoints are written in the foreground, because {obstacle}.")
        return obstacle is None

    def seal(self, resume_state: dict[str, Any], rotate: bool) -> None:
        """Commit in the background. Called after ``on_save``, so that what callbacks add or draw is included."""
        save, self.unsealed = self.unsealed, None
        if save is None:
            return
        trainer, ranks, started = self._trainer, self._ranks, time.monotonic()
        path, buffer = self._folder.path / save.name, io.BytesIO()
        resume_state = {**resume_state, **save.proof, "last_scheduled": self.best.last_scheduled}
        torch.save({"format_version": FORMAT_VERSION, **resume_state}, buffer)
        notes = ranks.gather((buffer.getvalue(), ranks.is_owner and not save.jobs and not path.is_dir()))
        if any(is_gone for _, is_gone in notes):
            self._events.once("no_checkpoint", "A callback or override took a checkpoint away; it can't be verified.")
            if ranks.is_owner:
                self._folder.abandon(save.name)
            return
        best, spared, self._sealed_best = self.best.name, self.best.spared(), self.best.current()
        limit, seconds = trainer.args.save_total_limit, save.seconds + time.monotonic() - started

        def prepare() -> None:
            if save.jobs:
                while save.jobs:
                    save.jobs.pop(0)()
                self._check_complete(self._folder.staging / save.name)
                self._folder.land(save.name)
            for rank in ranks.mates:
                (path / manifest.resume_file(rank)).write_bytes(notes[rank][0])

        def conclude(committed: bool) -> None:
            if not committed:
                return self._folder.abandon(save.name)
            self._folder.committed(save.name)
            self._context.status.write(last_checkpoint=save.name, best_checkpoint=best)
            details: dict[str, Any] = {"checkpoint": save.name, "seconds": seconds, "step": save.step}
            self._events.report("saved", f"{save.name} is committed.", logging.INFO, **details)
            if rotate:
                self._folder.rotate(self._lineage, limit, spared)

        self._seals += 1
        content = {
            "id": uuid.uuid5(uuid.UUID(ranks.token), str(self._seals)).hex,
            "step": save.step,
            "time": time.time(),
            "weights_finite": True,
            "run": self._lineage.as_json(),
            "settings": self._settings,
        }
        self._seal = Seal(path, content, ranks, self._seals, prepare, conclude, self._context.tick)
        self._seal.start()
        if trainer.args.push_to_hub:
            self.join()
            if self.last_step == save.step:
                trainer._push_from_checkpoint(str(path))

    def poll(self) -> None:
        """Surface a writer's error without waiting for the next save. Several ranks must do so at the same point."""
        if self._ranks.size == 1 and self._seal is not None and not self._seal.is_alive():
            self.join()

    def join(self) -> None:
        if (seal := self._seal) is None:
            return
        seal.join()
        self._seal = None
        if seal.error is not None and not isinstance(seal.error, WRITE_ERRORS):
            raise seal.error
        # This also keeps the store's host from leaving while another rank's thread still reads the outcome.
        if (failure := self._ranks.first(seal.failure)) is None:
            self._failures, self._committed_step, self.best.committed = 0, self.last_step, self._sealed_best
            if seal.error is not None:
                self._events.once("rotation", f"Old checkpoints can't be removed ({seal.error}). Remove them by hand.")
            return
        self._forget_best(step_of(seal.path.name) or 0)
        self.last_step, self.best.last_scheduled = self._committed_step, None
        self._fail(seal.path.name, failure, 0.0)

    def abandon(self, seconds: float | None) -> None:
        """Give a seal that long, and leave it: the ranks that it waits for may be gone."""
        if self._seal is not None:
            self._seal.join(seconds)
            self._seal.cancelled.set()

    def _fail(self, name: str, reason: str, seconds: float) -> None:
        self._failures, self._failure = self._failures + 1, reason
        self._events.report(
            "save_failed",
            f"{name} was not saved: {reason}. Nothing of it is left, and the earlier checkpoints stand. Check the "
            f"space and rights in {self._folder.path}: {MAX_FAILED_SAVES} failures in a row stop the run.",
            seconds=seconds,
        )
        if self._failures == MAX_FAILED_SAVES:
            raise self.error(f"{MAX_FAILED_SAVES} saves in a row failed")

    def error(self, what: str) -> CheckpointError:
        kept = f"checkpoint-{self._committed_step} is intact" if self._committed_step else "there is no checkpoint"
        return agreed(CheckpointError(f"{what} ({self._failure}), and {kept}. Fix that, then run again to resume."))
