"""Checks on the model and the arguments. None runs the model or reads a weight, which may be sharded."""

import tempfile

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from transformers import PreTrainedModel, Trainer

from ..compat import preparation as upstream
from ..compat import recomputation
from ..compat.adapter import TrainerAdapter
from ..compat.overrides import overrides
from ..engines import engine_of
from ..engines.tensors import full_size, is_flattened, plain_name, uncompiled
from .result import PreflightResult

_METRIC_SOURCES = (
    *("evaluate", "_evaluate", "evaluation_loop", "prediction_loop", "log"),
    *("_maybe_log_save_evaluate", "_determine_best_metric", "_save_checkpoint"),
)


def check_weights(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trainable:
        # Only the user's optimizer can hold frozen weights, for a callback to thaw later.
        may_thaw = trainer.optimizer is not None and _callbacks_with(trainer, "on_train_begin", "on_epoch_begin")
        remedy = "Load an adapter with is_trainable=True, or call requires_grad_(True) on what should learn."
        result.add("nothing_trainable", f"Every parameter is frozen. {remedy}", certain=not may_thaw)

    scaler = getattr(trainer.accelerator, "scaler", None)
    scales = trainer.args.fp16 or (scaler is not None and scaler.is_enabled())
    own_master_weights = engine_of(TrainerAdapter(trainer)).keeps_master_weights
    halves = [name for name, weight in trainable.items() if weight.dtype == torch.float16]
    if halves and scales and not own_master_weights:
        message = (
            f"fp16=True scales the gradients, which torch can't undo for float16 weights, and {len(halves)} trainable "
            f"tensors are float16, {halves[0]} first. Keep the trainable weights in float32, or use bf16=True."
        )
        result.add("fp16_weights", message)


def check_graph(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    """Finds the trainable tensors that reentrant checkpointing would cut off from the loss."""
    if not recomputation.needs_input_gradient(model, trainer.args) or recomputation.has_input_gradient(model):
        return
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    if any(
        weight.requires_grad for module in (model.get_input_embeddings(), *tables) for weight in module.parameters()
    ):
        return
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if cut_off := {weight for layers in stacks for weight in layers.parameters() if weight.requires_grad}:
        message = (
            f"{len(cut_off)} trainable tensors would get no gradient, as reentrant gradient checkpointing passes over "
            "the layers above frozen embeddings."
        )
        result.add("no_gradient", message)


def join_graph(trainer: Trainer) -> bool:
    """Does what ``enable_input_require_grads`` does, with a hook that can be pickled."""
    model: PreTrainedModel = uncompiled(extract_model_from_parallel(trainer.model))
    model.get_input_embeddings().register_forward_hook(_require_gradient)
    return True


def _require_gradient(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        output.requires_grad_(True)


def check_reloads(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    """``from_pretrained`` fills what the class builds from the config, so this builds that too, without memory."""
    is_plain = type(model).__module__.startswith("transformers.") and isinstance(model, PreTrainedModel)
    is_converted = any(getattr(model, name, None) for name in ("hf_quantizer", "_hf_peft_config_loaded"))
    if not is_plain or is_converted or is_flattened(model) or overrides(trainer, "_save", "save_model"):
        return
    built = {name: weight.numel() for name, weight in upstream.skeleton(model).state_dict().items()}
    weights = model.named_parameters(remove_duplicate=False)
    held = {plain_name(name): weight for name, weight in weights if weight.requires_grad}
    if lost := [name for name, weight in held.items() if built.get(name) != full_size(weight)]:
        message = (
            f"{len(lost)} trainable tensors, among them {lost[0]}, are not in the {type(model).__name__} that this "
            "config builds, or have another size there, so from_pretrained won't load what they learn. Bring the "
            "config in line with the model, or build them in a model class of your own."
        )
        result.add("not_reloadable", message)


def check_generation_config(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    if isinstance(model, PeftModel) or not getattr(model, "can_generate", bool)():
        return  # an adapter is saved without one
    config = upstream.generation_config_as_saved(model)
    with tempfile.TemporaryDirectory() as folder:
        try:
            config.save_pretrained(folder)
        except (ValueError, TypeError) as error:
            remedy = "Correct model.generation_config: sampling settings such as temperature need do_sample=True."
            reason = " ".join(str(error).split())
            message = f"The first save would fail. {remedy} transformers says: {reason}"
            result.add("generation_config", message, certain=not overrides(trainer, "_save", "save_model"))


def check_best_metric(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    wanted = trainer.args.metric_for_best_model
    if wanted is None or not upstream.consults_best_metric(trainer) or trainer.compute_metrics is not None:
        return
    if not upstream.has_only_built_in_metrics(trainer):
        return
    if overrides(trainer, *_METRIC_SOURCES) or _callbacks_with(trainer, "on_evaluate", "on_log"):
        return
    if TrainerAdapter(trainer).collects_metrics and overrides(trainer, "compute_loss", "prediction_step"):
        return  # trl reports whatever these add to its table
    sets = [f"{name}_" for name in trainer.eval_dataset] if isinstance(trainer.eval_dataset, dict) else [""]
    names = [prefix + name for name in upstream.built_in_metrics() for prefix in sets]
    name = wanted.removeprefix("eval_")
    if name not in names and (trainer.args.skip_memory_metrics or "mem_" not in name):
        message = (
            f"metric_for_best_model={wanted!r} is not among the metrics that evaluation will give, so the run would "
            f"fail there. Use 'eval_{names[0]}', or pass a compute_metrics that returns it."
        )
        result.add("best_metric", message)


def _callbacks_with(trainer: Trainer, *events: str) -> bool:
    return any(overrides(callback, *events) for callback in trainer.callback_handler.callbacks)
