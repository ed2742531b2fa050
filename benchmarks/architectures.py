"""Whether the audit and the rehearsal stop or cure any healthy run: every causal architecture, shrunk.

Each architecture of the installed transformers is built with small sizes and random weights. It takes one step plain,
packed, accumulated and with LoRA, in float32 and in bf16. A run that stock can't take either is left out.

A stop or cure counts as true only if stock shows the fault by itself, in a way that shares no code with the audit: its
float32 update in that set-up points elsewhere than the update of the same rows in the plainest one. For rounded
updates, stock's bf16 weights must make under 70% of float32's progress. Exits with 1 if any is false.

Run it with ``python -m benchmarks.architectures [NAME ...]``. ``--part 0/2`` takes every second architecture.
"""

import argparse
import collections
import contextlib
import copy
import io
import logging
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from robust_trainer import RobustSFTTrainer, RobustTrainerError
from tests import faults, tiny

SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "intermediate_size ffn_dim n_inner d_inner d_ff dff ffn_hidden_size moe_intermediate_size decoder_ffn_dim "
    "encoder_ffn_dim shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp vocab_size "
    "attention_hidden_size expert_ffn_hidden_size dense_intermediate_size vocab_size_per_layer_input mamba_d_ssm",
    16: "head_dim v_head_dim qk_head_dim kv_lora_rank q_lora_rank kv_channels global_head_dim chunk_size "
    "mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "state_size ssm_state_size hidden_size_per_layer_input",
    4: "num_local_experts num_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups eos_token_id bos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
LARGEST = 3_000_000
ROWS = Dataset.from_dict({"text": [" ".join(tiny.LETTERS[5 * row :][: 4 + 2 * row]) + " <eos>" for row in range(4)]})
EQUAL_ROWS = Dataset.from_dict({"text": [" ".join(tiny.LETTERS[:9]) + " <eos>"] * 4})
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1, "train_dataset": ROWS}
TOGETHER = {"per_device_train_batch_size": 4}
SINGLY = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
SET_UPS = {
    "plain": TOGETHER,
    "packed": {**TOGETHER, "packing": True},
    "accumulated": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    "lora": TOGETHER,
}


def shrunk(config):
    """The settings of a config, and of the configs in it, with small sizes and no dropout."""
    settings = {}
    stored = config.to_dict()
    depth = next((stored[name] for name in DEPTHS if isinstance(stored.get(name), int)), 0)
    for name, value in stored.items():
        if isinstance(
            inner := getattr(config, name, None) if isinstance(value, dict) else None, transformers.PretrainedConfig
        ):
            settings[name] = {**value, **shrunk(inner)}
        elif name in SMALL and (type(value) is int or name.endswith("_token_id")):
            settings[name] = SMALL[name]
        elif name in DEPTHS and isinstance(value, int):
            settings[name] = 2
        elif isinstance(value, list) and len(value) == depth > 2:  # One of each kind of layer, if there are two.
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif any(word in name for word in ("dropout", "pdrop", "layerdrop", "jitter")) and isinstance(value, float):
            settings[name] = 0.0
        elif name in ("is_decoder", "output_router_logits"):
            settings[name] = True
    return settings


def small_model(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**shrunk(config_class()))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > LARGEST:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).float()


def update(trainer_class, model, folder, **options):
    trainer = tiny.build(trainer_class, folder, model=copy.deepcopy(model), **{**ONE_STEP, **options})
    before = tiny.weights(trainer)
    with contextlib.redirect_stdout(io.StringIO()):
        return tiny.weights(tiny.trained(trainer)) - before


def plain_update(model):
    """What the cross-entropy of the model's own logits on the first row calls for, by torch alone."""
    model = copy.deepcopy(model)
    row = torch.tensor(tiny.tokenizer()(ROWS[0]["text"])["input_ids"])
    torch.nn.functional.cross_entropy(model(input_ids=row[None], use_cache=False).logits[0, :-1], row[1:]).backward()
    return -torch.cat([(0 * weight if weight.grad is None else weight.grad).flatten() for weight in model.parameters()])


def stock_shows(name, model, folder, options):
    """Whether stock, in float32 and left to itself, has the fault that the finding names."""

    def stocks(**changes):
        return update(trl.SFTTrainer, model, folder, **{**options, **changes})

    def differ(first, second):
        return not (first / first.norm() - second / second.norm()).norm() < 1e-4

    if name in ("rows_leak", "padding_leaks"):
        plain = getattr(model.config, "output_router_logits", False) and {"router_aux_loss_coef": 0.0}
        plain = plain if plain and "router_aux_loss_coef" in tiny.STOCK_FIELDS else {}
        alone = [stocks(train_dataset=ROWS.select([row]), packing=False, **plain) for row in range(len(ROWS))]
        labels = [len(text.split()) - 1 for text in ROWS["text"]]
        together = stocks(**TOGETHER, gradient_accumulation_steps=1, **plain)
        return differ(together, sum(count * part for count, part in zip(labels, alone, strict=True)))
    if name == "head_bypassed":
        return differ(stocks(train_dataset=ROWS.select([0]), packing=False, peft_config=None), plain_update(model))
    if name == "inflated_loss":
        whole = stocks(train_dataset=EQUAL_ROWS, **TOGETHER, gradient_accumulation_steps=1)
        return not (stocks(train_dataset=EQUAL_ROWS, **SINGLY) - whole).norm() < 1e-5 * whole.norm()
    if name == "updates_round_away":
        exact = stocks()
        rounded = update(trl.SFTTrainer, copy.deepcopy(model).bfloat16(), folder, **options)
        return bool(rounded @ exact < 0.7 * exact @ exact)
    return False


def judge(model, set_up, dtype, folder):
    """What became of one run: ``healthy``, ``stock fails``, or each stop and cure with ``true`` or ``FALSE``."""
    options = dict(SET_UPS[set_up])
    if set_up == "lora":
        options["peft_config"] = tiny.lora(lora_dropout=0.0, target_modules="all-linear")
    cast = copy.deepcopy(model).to(dtype)
    stops = []
    try:
        update(RobustSFTTrainer, cast, folder / "ours", **options)
    except Exception as error:
        try:
            update(trl.SFTTrainer, cast, folder / "stock", **options)
        except Exception:
            return ["stock fails"]
        rows = faults.json_lines(folder / "ours/_robust/events.jsonl")
        stops = [row["finding"] for row in rows if "finding" in row and row["level"] == "error"]
        if not (stops and isinstance(error, RobustTrainerError)):
            return [f"FALSE stop: {type(error).__name__}: {str(error)[:200]}"]
    acts = [*((name, "stop") for name in stops), *((name, "cure") for name in faults.cures(folder / "ours"))]
    if "head_bypassed" in stops:  # Then stock's update says nothing of the logits, by which the others were found.
        acts = [("head_bypassed", "stop")]
    shown = {name: stock_shows(name, model, folder / "stock", options) for name, _ in acts}
    return [f"{'true' if shown[name] else 'FALSE'} {act}: {name}" for name, act in acts] or ["healthy"]


def outcomes_of(kind, dtypes=(torch.float32, torch.bfloat16)):
    """Each run's outcomes by its name. None if the architecture can't be shrunk so that stock trains it."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = small_model(kind)
            if not update(trl.SFTTrainer, model, Path(scratch), **TOGETHER).isfinite().all():
                return None
        except Exception:
            return None
        runs = [(set_up, dtype) for set_up in SET_UPS for dtype in dtypes]
        return {
            f"{set_up} {dtype}": judge(model, set_up, dtype, Path(scratch, f"{set_up}{dtype}"))
            for set_up, dtype in runs
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--part", default="0/1")
    options = parser.parse_args()
    first, every = map(int, options.part.split("/"))
    logging.disable(logging.CRITICAL)
    disable_progress_bars()
    torch.set_num_threads(1)
    totals = collections.Counter()
    for kind in options.names[first::every]:
        outcomes = outcomes_of(kind)
        totals["architectures trained" if outcomes else "architectures that can't be shrunk"] += 1
        remarks = collections.defaultdict(list)
        for run, of_run in (outcomes or {}).items():
            totals.update(["runs", *(outcome[:60] for outcome in of_run)])
            for outcome in set(of_run) - {"healthy"}:
                remarks[outcome].append(run.replace("torch.", ""))
        shown = "; ".join(f"{outcome} ({', '.join(runs)})" for outcome, runs in remarks.items()) or "healthy"
        print(f"{kind:28}{shown if outcomes else 'not shrunk'}", flush=True)
    print(*(f"{count:6} {what}" for what, count in sorted(totals.items())), sep="\n")
    return int(any("FALSE" in what for what in totals))


if __name__ == "__main__":
    sys.exit(main())
