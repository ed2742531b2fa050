"""The table of hooks: the methods and attributes of upstream's objects that ``Attacher`` stands in for.

No module or class is patched, only a trainer's own objects. These files change such an object without a row here, so
that nothing checks that the change takes effect:

- ``checkpoints/reloadable.py`` takes the ``torch.compile`` wrappers off the model for a save or a load.
- ``compat/tracker_runs.py`` stands in for a tracker's client while that opens its run.
- ``compat/evaluation_scale.py`` adds a forward hook to see what an override passes to the model.
- ``compat/masks.py`` wraps the trainer's collator.
- ``step/rows/`` stands in for a loader's dataset and collator, and adds forward hooks to read each label's loss.
- ``step/fast/memory_model.py`` adds forward hooks to measure a pass, and turns gradient checkpointing off.

Plain values, such as a counter or a config's field, are also set without a row.
"""

from collections.abc import Callable
from enum import Enum, IntEnum, unique
from typing import Any

from .versions import Quirk, arrived_by

Original = Callable[..., Any]  # What a hook stands in front of.
Handler = Callable[..., object]  # Takes the original, and then the original's arguments.


class Owner(Enum):
    """What a hook is attached to. Most values are attributes of the trainer."""

    TRAINER = "trainer"
    ADAPTER = "adapter"
    GIVEN = "given"  # An object that the caller names: a wrapped model, an inner optimizer.
    ARGS = "args"
    STATE = "state"
    CALLBACKS = "callback_handler"
    ACCELERATOR = "accelerator"
    OPTIMIZER = "optimizer"
    MODEL = "model"


class Due(IntEnum):
    """By when upstream must have called a hook."""

    TRAIN_BEGIN = 1
    FIRST_BATCH = 2
    EACH_STEP = 3
    TRAIN_END = 4
    NEVER = 5  # That depends on the run.


_SAVES = ("checkpoints",)
_PIECES = ("memory", "trim_padding")


@unique
class Hook(Enum):
    """A method or attribute of upstream's that we attach to: its owner, its name, and by when it must be called.

    ``needed_by`` is for the rows that are attached in passing. The session knows who asked for the others.
    ``absent_when`` is the quirk that excuses a missing target.
    """

    # The points of the loop, at which the session calls the guards.
    TRAIN_BEGIN = Owner.CALLBACKS, "on_train_begin", Due.TRAIN_BEGIN
    EPOCH_BEGIN = Owner.CALLBACKS, "on_epoch_begin", Due.FIRST_BATCH
    STEP_BEGIN = Owner.CALLBACKS, "on_step_begin"
    TRAINING_STEP = Owner.TRAINER, "training_step", Due.EACH_STEP
    STEP_END = Owner.CALLBACKS, "on_step_end", Due.EACH_STEP
    BOUNDARY = Owner.TRAINER, "_maybe_log_save_evaluate", Due.EACH_STEP
    LOG = Owner.TRAINER, "log"
    ON_PREDICTION_STEP = Owner.CALLBACKS, "on_prediction_step"
    EPOCH_END = Owner.CALLBACKS, "on_epoch_end", Due.TRAIN_END
    TRAIN_END = Owner.CALLBACKS, "on_train_end", Due.TRAIN_END

    # The loss and the update.
    COMPUTE_LOSS = Owner.TRAINER, "compute_loss"
    BACKWARD = Owner.ACCELERATOR, "backward", Due.NEVER, ("loss_scaling", *_PIECES)
    NO_SYNC = Owner.ACCELERATOR, "no_sync"
    CLIP = Owner.ACCELERATOR, "clip_grad_norm_"
    CREATE_OPTIMIZER = Owner.TRAINER, "create_optimizer"
    OPTIMIZER_STEP = Owner.OPTIMIZER, "step", Due.EACH_STEP
    BEFORE_INNER_STEP = Owner.GIVEN, "register_step_pre_hook", Due.NEVER, ("optimizer_state",)
    BEFORE_WIDE_STEP = Owner.GIVEN, "register_step_pre_hook", Due.NEVER, ("steps",)
    AFTER_WIDE_STEP = Owner.GIVEN, "register_step_post_hook", Due.NEVER, ("steps",)
    ZERO_STEP = Owner.GIVEN, "step", Due.EACH_STEP
    ZERO_INNER_STEP = Owner.GIVEN, "step", Due.NEVER, ("steps",)
    ZERO_OFFLOADED_NORM = Owner.GIVEN, "complete_grad_norm_calculation_for_cpu_offload", Due.NEVER, ("steps",)

    # A batch in several passes.
    GATHER = Owner.ACCELERATOR, "gather", Due.NEVER, _PIECES
    LABEL_COUNT = Owner.TRAINER, "_get_num_items_in_batch", Due.NEVER, _PIECES, arrived_by("4.57")
    DDP_PRE_FORWARD = Owner.GIVEN, "_pre_forward", Due.NEVER, _PIECES, arrived_by("2.1", "torch")
    ZERO_ENGINE_STEP = Owner.GIVEN, "step", Due.NEVER, _PIECES
    ZERO_ENDS_STEP = Owner.GIVEN, "is_gradient_accumulation_boundary", Due.NEVER, _PIECES
    ZERO_SET_ENDS_STEP = Owner.GIVEN, "set_gradient_accumulation_boundary", Due.NEVER, _PIECES
    MODULE_FORWARD = Owner.GIVEN, "forward", Due.NEVER, ("fast_steps",)
    RECOMPUTED = Owner.GIVEN, "_gradient_checkpointing_func", Due.NEVER, ("fast_steps",)
    DDP_FORWARD = Owner.GIVEN, "_run_ddp_forward", Due.NEVER, _PIECES

    # Evaluation and logging.
    EVALUATION = Owner.TRAINER, "evaluate"
    EVALUATION_LOADER = Owner.TRAINER, "get_eval_dataloader", Due.NEVER, ("steps",)
    EVALUATION_LOOP = Owner.TRAINER, "evaluation_loop"
    PREDICTION_STEP = Owner.TRAINER, "prediction_step"
    COMPUTE_METRICS = Owner.TRAINER, "compute_metrics", Due.NEVER, ("values",)
    NAN_FILTER = Owner.ARGS, "logging_nan_inf_filter", Due.NEVER, ("steps",)
    ON_EVALUATE = Owner.CALLBACKS, "on_evaluate"
    ON_LOG = Owner.CALLBACKS, "on_log"
    CALL_EVENT = Owner.CALLBACKS, "call_event", Due.FIRST_BATCH

    # A save.
    SAVE_CHECKPOINT = Owner.TRAINER, "_save_checkpoint"
    ON_SAVE = Owner.CALLBACKS, "on_save"
    OUTPUT_DIR = Owner.TRAINER, "_get_output_dir", Due.NEVER, _SAVES
    PUSH = Owner.TRAINER, "_push_from_checkpoint", Due.NEVER, _SAVES
    SAVE_LIMIT = Owner.ARGS, "save_total_limit", Due.NEVER, _SAVES
    PICKLE_ARGS = Owner.ARGS, "__reduce_ex__"
    MODEL_CARD = Owner.TRAINER, "create_model_card", Due.NEVER, _SAVES
    SAVE_MODEL = Owner.TRAINER, "save_model", Due.NEVER, _SAVES
    SAVE_OPTIMIZER = Owner.TRAINER, "_save_optimizer_and_scheduler", Due.NEVER, _SAVES
    SAVE_SCALER = Owner.TRAINER, "_save_scaler", Due.NEVER, _SAVES, arrived_by("4.49")
    SAVE_RANDOM_STATE = Owner.TRAINER, "_save_rng_state", Due.NEVER, _SAVES
    SAVE_STATE = Owner.STATE, "save_to_json", Due.NEVER, _SAVES
    SAVE_PRETRAINED = Owner.MODEL, "save_pretrained", Due.NEVER, _SAVES
    OPTIMIZER_STATE = Owner.OPTIMIZER, "state_dict", Due.NEVER, _SAVES
    SAVES_ON_THIS_RANK = Owner.MODEL, "should_save_on_this_rank", Due.NEVER, _SAVES, arrived_by("5.15")
    ZERO_SAVE_SHARD = Owner.GIVEN, "save", Due.NEVER, _SAVES
    ZERO_SAVE_SCRIPT = Owner.GIVEN, "_copy_recovery_script", Due.NEVER, _SAVES
    JIT_CHECKPOINT = Owner.GIVEN, "enable_jit_checkpoint", Due.NEVER, ("signals",)

    # The place in the data, and a resume.
    TRAINING_LOOP = Owner.TRAINER, "_inner_training_loop", Due.TRAIN_BEGIN
    LOADER = Owner.TRAINER, "get_train_dataloader", Due.TRAIN_BEGIN
    PREPARE_LOADER = Owner.ACCELERATOR, "prepare_data_loader", Due.NEVER, ("steps", *_SAVES)
    PREPARE = Owner.ACCELERATOR, "prepare", Due.NEVER, _SAVES
    ZERO_LOAD = Owner.GIVEN, "load_checkpoint", Due.NEVER, _SAVES
    ZERO_IS_UNIVERSAL = Owner.GIVEN, "load_universal_checkpoint", Due.NEVER, _SAVES
    WINDOW = Owner.TRAINER, "get_batch_samples", Due.FIRST_BATCH, (), arrived_by("4.46")
    RUN_EPOCH = Owner.TRAINER, "_run_epoch", Due.FIRST_BATCH, (), arrived_by("5.3")
    STATE_REPLACED = Owner.ADAPTER, "state_replaced", Due.TRAIN_BEGIN
    EVALUATE = Owner.TRAINER, "_evaluate", Due.NEVER, (), arrived_by("4.42")
    LOAD_WEIGHTS = Owner.TRAINER, "_load_from_checkpoint"
    LOAD_OPTIMIZER = Owner.TRAINER, "_load_optimizer_and_scheduler", Due.TRAIN_BEGIN
    LOAD_RANDOM_STATE = Owner.TRAINER, "_load_rng_state"
    LOAD_BEST = Owner.TRAINER, "_load_best_model"
    LOAD_ADAPTER = Owner.GIVEN, "load_adapter", Due.NEVER, _SAVES
    LOAD_OPTIMIZER_STATE = Owner.GIVEN, "load_state_dict", Due.NEVER, _SAVES
    LOAD_STATE_DICT = Owner.MODEL, "load_state_dict", Due.NEVER, _SAVES
    DEVICE = Owner.ARGS, "_setup_devices", Due.NEVER, _SAVES
    OLD_DEVICE = Owner.ARGS, "__cached__setup_devices", Due.NEVER, _SAVES
    LOG_FILTER = Owner.GIVEN, "addFilter", Due.NEVER, _SAVES

    # What no guard owns: the translation between versions.
    PREPARE_DATASET = Owner.TRAINER, "_prepare_dataset"
    MAX_LENGTH = Owner.GIVEN, "max_length"
    ANSWERS_ONLY = Owner.GIVEN, "assistant_only_loss"
    AFTER_FORWARD = Owner.GIVEN, "register_forward_hook"

    __hash__ = object.__hash__  # Enum's own is written in Python, and a step looks hooks up fifty times.

    def __init__(
        self,
        owner: Owner,
        attribute: str,
        due: Due = Due.NEVER,
        needed_by: tuple[str, ...] = (),
        absent_when: Quirk | None = None,
    ) -> None:
        self.owner = owner
        self.owners_name: str = owner.value
        self.attribute = attribute
        self.due = due
        self.needed_by = needed_by
        self.absent_when = absent_when


def ignore(*_args: object, **_kwargs: object) -> None:
    """A handler that drops the call."""
