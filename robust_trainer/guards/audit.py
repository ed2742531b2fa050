"""The guard that audits the run's way of batching before step 1, and cures what that changes."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..compat import fused_head
from ..compat.adapter import Batch
from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original
from ..compat.overrides import Call, overrides
from ..compat.recomputation import checkpointed
from ..formats import Part
from ..session import Session
from ..step import layouts
from ..step.audit import Auditor, Inflation
from ..step.fast import census, check, memory_model
from ..step.isolation import isolated
from ..step.layouts import Layout
from ..step.rehearsal import row_lengths
from ..step.trial import sequences
from .first_batch import FirstBatchGuard
from .loss_scaling import LossScaling
from .memory import Memory

_MOST_TOKENS = 256
_ROOM_TO_SPARE = 2  # Later batches may need more padding than the first.


@dataclass
class _Measured:
    """What one rank's audit has shown."""

    layout: Layout | None = None  # Set if it changes what the rows compute.
    padding_helps: bool = False
    cache_leaks: bool = False
    inflation: Inflation | None = None
    bypasses_head: bool = False


class Audit(FirstBatchGuard):
    """Checks that packing, padding, accumulation and several ranks give what the rows give one at a time."""

    part = "audit"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._repads_for: str | None = None  # The finding that has batches run as rows padded on the right.
        self._turns_cache_off = False
        self._cures_are_announced = False

    def state_dict(self) -> Part:
        return {**super().state_dict(), "repads_for": self._repads_for, "turns_cache_off": self._turns_cache_off}

    def load_state_dict(self, saved: Part) -> None:
        super().load_state_dict(saved)
        self._repads_for = saved.get("repads_for")
        self._turns_cache_off = saved.get("turns_cache_off", False)

    def on_start(self) -> None:
        self.session.cured_evaluation.close()  # That of an earlier run of this trainer.

    def on_train_begin(self) -> None:
        self._cures_are_announced = False

    def on_epoch_begin(self) -> None:
        """A resumed run may evaluate before it trains."""
        if not self._cures_are_announced:
            self._cures_are_announced = True
            message = "The audit found this when the run began."
            if self._repads_for and not self.findings.cure(self._repads_for, message):
                self._repads_for = None
            self._turns_cache_off = self._turns_cache_off and self.findings.cure("rows_leak", message)
            self._apply_cures()

    def examine(self, inputs: Batch, count: object) -> None:
        session = self.session
        if not session.task.knows_loss:  # The status says so.
            return
        if why := session.ranks.first(self._why_not_at_all(inputs)):
            self.leave_out("batching", why)
            return
        tokens = torch.cat([row["input_ids"][0] for row in sequences(inputs)])[-_MOST_TOKENS:].cpu()
        own = (self._layout_of(inputs), len(inputs["input_ids"]), tokens, count is not None)
        layout, rows, tokens, is_counted = session.ranks.gather(own)[0]  # So that all ranks make the same passes.
        self._note_limits(is_counted)
        measured = _Measured()
        has_neighbours = layout.is_joined or layout.is_padded or rows > 1
        try:
            self._measure(measured, layout if has_neighbours else None, tokens, is_counted)
        except Exception as error:  # If the fault is the model's, step 1 will raise it.
            self.leave_out("batching", error)
        faulty = [theirs for theirs in session.ranks.gather(measured) if theirs != _Measured()]
        if faulty:
            self._act(faulty[0], inputs)

    def _layout_of(self, inputs: Batch) -> Layout:
        """The first batch may happen to need no padding. If the dataset's rows differ in length, later ones will."""
        args = self.trainer.args
        layout = Layout.of(inputs, may_join=args.train_batch_size > 1 or bool(getattr(args, "packing", False)))
        if layout.is_joined or layout.is_padded or "attention_mask" not in layout.keys:
            return layout
        lengths = row_lengths(self.trainer.train_dataset)
        if len(inputs["input_ids"]) == 1 or lengths is None:
            return layout
        longest = min(lengths.max(), getattr(args, "max_length", None) or lengths.max())
        if lengths.min() >= longest:
            return layout
        pads_left = getattr(getattr(self.trainer.data_collator, "tokenizer", None), "padding_side", None) == "left"
        return replace(layout, is_padded=True, pads_left=pads_left, pad_id=self._pad_id)

    @property
    def _pad_id(self) -> int:
        return getattr(self.trainer.processing_class, "pad_token_id", None) or 0

    def _why_not_at_all(self, inputs: Batch) -> str | None:
        is_decoder = not getattr(self.adapter.text_config, "is_encoder_decoder", True)
        if not (is_decoder and layouts.is_text(inputs)) or self.session.task.count_labels(inputs) is None:
            return "the batches are not a decoder's text with its labels"
        if overrides(self.trainer, "_prepare_inputs"):
            return "your _prepare_inputs decides what the model gets"
        return "the model is split over the ranks" if self.adapter.splits_model else None

    @property
    def _has_own_loss(self) -> bool:
        is_overridden = overrides(self.trainer, "compute_loss", "training_step")
        return bool(is_overridden or getattr(self.trainer, "compute_loss_func", None))

    def _note_limits(self, is_counted: bool) -> None:
        args = self.trainer.args
        if self._has_own_loss:
            self.leave_out("loss", "it is your own, and so has no plain reference. Only the model is checked")
        elif not is_counted and args.gradient_accumulation_steps > 1:
            message = "Each micro-batch counts alike in a step, however many labels it has. That is stock's way here."
            self.findings.add("mean_of_means", message)
        elif self.session.ranks.size > (self.adapter.counted_ranks if is_counted else 1):
            message = "Each rank counts alike in a step, however many labels it has. That is stock's way here."
            self.findings.add("mean_of_means", message)

    def _measure(self, measured: _Measured, layout: Layout | None, tokens: torch.Tensor, is_counted: bool) -> None:
        session = self.session
        is_sharded = session.engine.is_sharded
        scaling = session.guard(LossScaling)
        micro_batches = self.adapter.micro_batches
        counted_ranks = self.adapter.counted_ranks
        checks_scale = bool(is_counted and micro_batches * counted_ranks > 1 and scaling and scaling.trusts_the_model())

        def on_any_rank(answer: bool) -> bool:
            return bool(session.ranks.most(int(answer))) if is_sharded else bool(answer)

        if is_sharded:  # Each pass gathers all weights, so only the set-ups that are most at risk get any.
            layout = layout if layout and layout.is_joined else None
            is_at_risk = checks_scale and bool(session.task.why_not_summed(self.trainer))
            checks_scale = all(session.ranks.gather(is_at_risk))
            self.leave_out(
                "gradient", "under a sharded engine only joined rows and a router's loss are tried, forwards"
            )
        checks_head = bool(fused_head.way_around(self.trainer)) and not (is_sharded or self._has_own_loss)
        if layout is None and not checks_scale and not checks_head:
            return

        with isolated(session.engine) as model:
            auditor = Auditor(self.adapter, model, tokens, on_any_rank)
            if layout and auditor.changes_rows(layout):
                is_other = layout.is_joined or layout.pads_left
                measured.padding_helps = is_other and not auditor.changes_rows(layout.padded_on_the_right())
                measured.layout = layout
            elif layout and layout.is_joined and on_any_rank(self._may_fill_cache()):
                measured.cache_leaks = auditor.changes_rows(layout, use_cache=True)
            if checks_scale:
                measured.inflation = auditor.inflation(micro_batches, counted_ranks)
            measured.bypasses_head = checks_head and auditor.bypasses_head()

    def _may_fill_cache(self) -> bool:
        """With a cache, transformers ignores where rows start. The loss that calls the model may not turn it off."""
        if checkpointed(self.trainer.model) or not getattr(self.adapter.text_config, "use_cache", False):
            return False
        for method in [*overrides(self.trainer, "compute_loss"), vars(self.adapter.base).get("compute_loss")]:
            if code := getattr(method and inspect.unwrap(method), "__code__", None):
                if "use_cache" in repr(code.co_consts):
                    return False
                if "compute_loss" not in code.co_names:  # It doesn't go on to the next.
                    return True
        return True

    def _act(self, measured: _Measured, inputs: Batch) -> None:
        if measured.bypasses_head:
            self._report_bypassed_head()
        if measured.cache_leaks:
            message = "The loss leaves the key-value cache on, with which packed rows attend to each other."
            self._turns_cache_off = self.findings.cure("rows_leak", message)
        if measured.layout is not None:
            self._act_on_layout(measured.layout, measured.padding_helps, inputs)
        if measured.inflation and (scaling := self.session.guard(LossScaling)):
            scaling.inflation = measured.inflation
        self._apply_cures()

    def _report_bypassed_head(self) -> None:
        message = (
            "trl computes the loss from the last hidden states and the head's weight, but this model does more to get "
            f"its logits. So another model would be trained than is served. {fused_head.way_around(self.trainer)}"
        )
        # A script's hook or wrapper may mean to change the loss alone, or the logits alone.
        own_code = census.take(self.trainer).foreign()
        is_edited = any(code.place == census.WHOLE_MODEL or code.slot.endswith("hooks") for code in own_code)
        self.findings.add("head_bypassed", message, certain=not self.session.ranks.most(int(is_edited)))

    def _act_on_layout(self, layout: Layout, padding_helps: bool, inputs: Batch) -> None:
        """Collective. Cure it if padded rows are right and can be had, and else stop."""
        if layout.is_joined:
            name = "rows_leak"
            setting = "packing" if getattr(self.trainer.args, "packing", False) else "padding_free"
            cause = f"With {setting}, rows that share a sequence see each other in this model."
            remedy = "Turn off packing and padding_free."
        elif layout.pads_left:
            name = "padding_leaks"
            cause = "Padding on the left changes what this model computes for a row."
            remedy = 'Set tokenizer.padding_side = "right".'
        else:
            name = "padding_leaks"
            cause = "What this model computes for a row depends on its padding, or on the other rows of its batch."
            remedy = ""
        if not padding_helps:
            remedy = (
                "Mend the layer that mixes positions or rows, or set per_device_train_batch_size=1 without packing."
            )
            self.findings.add(name, f"{cause} {remedy}")
        elif why := self.session.ranks.first(self._why_not_repadded(layout, inputs)):
            self.findings.add(name, f"{cause} They can't be run as padded rows: {why}. {remedy}")
        elif self.findings.cure(name, f"{cause} {remedy}"):
            self._repads_for = name

    def _why_not_repadded(self, layout: Layout, inputs: Batch) -> str | None:
        """Collective. Padding takes memory, unless the batch can be cut into pieces no larger than it was."""
        session = self.session
        if (why := session.ranks.first(layouts.why_not_repadded(inputs))) or not layout.is_joined:
            return why
        padded = self._repadded(inputs)
        why = session.passes.planner.why_not_cut(padded) if session.guard(Memory) else "the memory guard is off"
        if not (why := session.ranks.first(why)):
            return None
        needs = memory_model.measure(session.engine, check.probe_rows(padded["input_ids"]))
        keeps = not checkpointed(self.trainer.model)
        fitting = needs.positions_in(memory_model.free_bytes(session.engine), padded["input_ids"].shape[1], keeps)
        has_room = _ROOM_TO_SPARE * padded["input_ids"].numel() <= fitting
        return None if has_room else f"too little memory is free, and they can't be cut into pieces, as {why}"

    def _repadded(self, inputs: Batch) -> Batch:
        return layouts.as_padded_rows(inputs, self._pad_id)

    def _apply_cures(self) -> None:
        """To the pieces of training, and to evaluation for as long as the trainer lasts."""
        self.session.passes.planner.unpacks = self._repads_for == "rows_leak"
        self.session.cured_evaluation.close()
        if self._repads_for or self._turns_cache_off:
            self.session.cured_evaluation.enter_context(self.adapter.attach(Hook.PREDICTION_STEP, self._predict))

    def run_step(self, training_step: Original, call: Call) -> object:
        if not (self._repads_for or self._turns_cache_off):
            return super().run_step(training_step, call)
        with self._cured(call.get("inputs")) as inputs:
            return call.changed("inputs", inputs).to(training_step)

    def _predict(self, predict: Original, model: object, inputs: Batch, *args: object, **kwargs: object) -> object:
        with self._cured(inputs) as cured:
            return predict(model, cured, *args, **kwargs)

    @contextlib.contextmanager
    def _cured(self, inputs: Batch) -> Iterator[Batch]:
        """Gives the batch to run. The config that is saved keeps its cache."""
        config = self.adapter.text_config
        with assigned(config, "use_cache", False) if self._turns_cache_off else contextlib.nullcontext():
            can_repad = self._repads_for and layouts.is_text(inputs) and not layouts.why_not_repadded(inputs)
            yield self._repadded(inputs) if can_repad else inputs
