"""The command ``sft``, which builds a trainer from flags and trains it.

The heavy imports are inside the functions, because a config file's ``env:`` block must be set before them.
"""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError, ConfigError, DataError, RobustTrainerError
from ..findings import is_accepted
from ..record.messages import logger, say
from ..record.status import read_status
from . import settings
from .outages import raise_if_outage

if TYPE_CHECKING:
    from ..trainer import RobustSFTTrainer

_RIVALS = [
    ("dtype", "torch_dtype"),
    ("dataset_name", "datasets"),
    ("eval_file", "eval_fraction"),
    ("eval_file", "test_split_size"),
    ("eval_fraction", "test_split_size"),
    ("warmup_ratio", "warmup_steps"),
]


@dataclasses.dataclass
class _ScriptOptions:
    """The options of trl's script that belong to no config."""

    resume_from_checkpoint: bool | str | None = dataclasses.field(
        default=None, metadata={"help": "true (the default) resumes if there is a checkpoint; or false, or a folder."}
    )
    gradient_checkpointing_use_reentrant: bool | None = None
    ignore_bias_buffers: bool = dataclasses.field(default=False, metadata={"help": "No effect, as in trl sft."})


def train(argv: list[str]) -> int:
    return run(build_trainer(argv))


def run(trainer: "RobustSFTTrainer") -> int:
    """Train what ``build_trainer`` built, and save it."""
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    trainer.save_model()  # pushes too, under push_to_hub
    _announce(trainer, f"Saved the model in {trainer.args.output_dir}")
    if trainer.args.push_to_hub and trainer.is_world_process_zero():
        say(f"Pushed it to the hub as {trainer.hub_model_id}")
    answers_for_the_mirror = trainer.args.checkpoint_mirror and trainer.is_world_process_zero()
    trainer.end()
    if answers_for_the_mirror:
        _require_mirrored(Path(trainer.args.output_dir))
    return 0


def _require_mirrored(output_dir: Path) -> None:
    """A scheduler gives the machine away once the command has succeeded, and its disk goes with it."""
    status = read_status(output_dir) or {}
    mirror = status.get("mirror")
    if mirror and mirror["error"] and mirror["last_checkpoint"] != status.get("last_checkpoint"):
        raise CheckpointError(
            f"The run is finished and saved in {output_dir}, but its last checkpoint is not in the mirror "
            f"{mirror['url']} ({mirror['error']}). Copy the folder before this machine goes, or run again here."
        )


def _announce(trainer: "RobustSFTTrainer", text: str) -> None:
    if trainer.is_local_process_zero():
        say(text)


def build_trainer(argv: list[str], **overrides: object) -> "RobustSFTTrainer":
    """The trainer that these flags describe. ``overrides`` are fields of its config."""
    from_file = settings.read_file(argv)

    import transformers

    from ..compat.arguments import PAIRS
    from ..compat.mixtures import is_mixed
    from ..compat.model_options import ModelOptions
    from ..compat.older_runs import began_before_0_3, holds_older_run
    from ..compat.vision import WHY_NO_IMAGES
    from ..config import RobustSFTConfig
    from .sources import DataOptions, is_taken_for_a_pair, prompt_as_text, with_text_in_text

    rivals = _RIVALS + [(pair.live, pair.other) for pair in PAIRS]
    given = settings.gather(argv, from_file, (ModelOptions, DataOptions, _ScriptOptions, RobustSFTConfig), rivals)
    ignores_lora = not given.get("use_peft") and any(name.startswith("lora_") for name in given)
    declines_lora = given.get("use_peft") is False
    model, data, script = (_take(kind, given) for kind in (ModelOptions, DataOptions, _ScriptOptions))
    given = {"output_dir": "trainer_output", **given, **overrides}
    given["model_init_kwargs"] = model.init_kwargs(given.get("model_init_kwargs"))
    _apply_script_options(script, given)
    if data.eval_file or data.eval_fraction:
        _turn_evaluation_on(given)
    with _as_bad_input("The options are not valid"):
        config = RobustSFTConfig(**given)
        extras = {"peft_config": model.peft_config(), "quantization_config": model.quantization_config()}
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and config.world_size == 1:
        raise ConfigError("Several processes were started, but each would train alone. On CPUs, set use_cpu.")
    is_older_run = holds_older_run(config)
    if ignores_lora:
        cause = "The lora_ options are ignored and the whole model is trained. Set use_peft to use them"
        if not (declines_lora or is_older_run):
            raise ConfigError(f"{cause}, or set use_peft to false if this is intended.")
        logger.warning("%s.", cause)

    seed = config.seed if config.data_seed is None else config.data_seed
    train_rows, eval_rows = data.load(
        config.output_dir,
        seed,
        evaluates=config.eval_strategy != "no",
        text_field=given.get("dataset_text_field"),
        by_groups=not (is_older_run or is_accepted("eval_overlap", config.accept_findings or ())),
        mixes_as_0_2=bool(data.datasets) and began_before_0_3(config),
    )
    if is_mixed(train_rows) and config.dataset_text_field != "text":  # There the text has one name, whatever it had.
        eval_rows = with_text_in_text(eval_rows, config.dataset_text_field)
        config.dataset_text_field = "text"
    if config.dataset_text_field == "prompt" and is_taken_for_a_pair(train_rows):
        train_rows = prompt_as_text(train_rows)
        eval_rows = prompt_as_text(eval_rows)
        config.dataset_text_field = "text"
    if WHY_NO_IMAGES and {"image", "images"} & {*(train_rows.column_names or ())} and not began_before_0_3(config):
        raise DataError(f"The rows have images, and {WHY_NO_IMAGES}.")
    name = os.path.expanduser(model.model_name_or_path)
    with _as_bad_input(f"The model {name} can't be loaded; check model_name_or_path"):
        tokenizer = _tokenizer(name, config)
    transformers.set_seed(config.seed)  # older trl draws the adapter's weights before it seeds
    trainer = _trainer(name, config, train_rows, eval_dataset=eval_rows, processing_class=tokenizer, **extras)
    if data.mixture and trainer.is_local_process_zero():
        logger.info("%s", data.mixture.summary(trainer.processing_class))
    return trainer


def _trainer(name: str, config: Any, train_rows: Any, **arguments: object) -> "RobustSFTTrainer":
    from ..sft.conversations import template_failure
    from ..trainer import RobustSFTTrainer

    with _as_bad_input("The trainer can't be built"):
        try:
            return RobustSFTTrainer(name, config, train_dataset=train_rows, **arguments)
        except RobustTrainerError:
            raise
        except Exception as error:
            if failure := template_failure(error):
                raise DataError(failure) from error
            if not isinstance(error, KeyError) or error.args != (config.dataset_text_field,):
                raise
            raise DataError(
                f"The data has no column {error}, messages, or prompt and completion; it has "
                f"{train_rows.column_names}. Set dataset_text_field."
            ) from error


def _take(kind: Any, given: dict[str, Any]) -> Any:
    return kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given})


def _apply_script_options(script: _ScriptOptions, given: dict[str, Any]) -> None:
    resume = script.resume_from_checkpoint
    if isinstance(resume, str) and not os.path.isdir(resume := os.path.expanduser(resume)):
        raise ConfigError(f"resume_from_checkpoint={resume!r} is no folder. Give a checkpoint, true or false.")
    if resume and given.get("overwrite_output_dir"):
        logger.warning("resume_from_checkpoint is set, so the run resumes. Unset it to let overwrite_output_dir act.")
    given["resume_from_checkpoint"] = not given.get("overwrite_output_dir") if resume is None else resume
    if script.gradient_checkpointing_use_reentrant is not None:
        options = given.setdefault("gradient_checkpointing_kwargs", {})
        options.setdefault("use_reentrant", script.gradient_checkpointing_use_reentrant)
    if script.ignore_bias_buffers:
        logger.warning("ignore_bias_buffers has no effect, here or in trl sft. Set ddp_broadcast_buffers to false.")


def _turn_evaluation_on(given: dict[str, Any]) -> None:
    if "eval_strategy" in given or "evaluation_strategy" in given:
        return
    given["eval_strategy"] = "steps" if "eval_steps" in given else "epoch"
    if given.get("load_best_model_at_end") and given.get("save_strategy", "steps") == "steps":
        given["eval_strategy"] = "steps"  # stock wants an evaluation at every save
        given.setdefault("eval_steps", given.get("save_steps", 500))


def _tokenizer(name: str, config: Any) -> Any:
    import transformers

    shared = {"trust_remote_code": config.trust_remote_code, **config.model_init_kwargs}
    shared = {key: shared[key] for key in ("trust_remote_code", "revision", "cache_dir", "token") if key in shared}
    if hasattr(transformers.AutoConfig.from_pretrained(name, **shared), "vision_config"):
        return None  # trl picks the processor
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **shared)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@contextmanager
def _as_bad_input(what: str) -> Iterator[None]:
    """While a run is being set up, these errors come from what the user gave."""
    try:
        yield
    except RobustTrainerError:
        raise
    except (ValueError, OSError, ImportError) as error:
        raise_if_outage(error)
        raise ConfigError(f"{what}: {settings.one_line(error)}.") from error
