"""A tiny real model, tokenizer and dataset, and a way to build stock's trainer or ours on any stack."""

import dataclasses
import inspect
import string

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import robust_trainer

LETTERS = list(string.ascii_lowercase)
SPECIALS = ["<pad>", "<eos>", "<unk>", "<bos>", "<user>", "<assistant>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message['role'] }}> {{ message['content'] }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
STOCK_CONFIG = getattr(trl, "SFTConfig", transformers.TrainingArguments)
STOCK_FIELDS = {field.name for field in dataclasses.fields(STOCK_CONFIG)}
TRANSFORMERS, TRL, TORCH = (tuple(map(int, one.__version__.split(".")[:2])) for one in (transformers, trl, torch))

# These trl releases default to a chunked loss, under which stock can't smooth labels or hand logits to compute_metrics.
STOCK_DIVIDES_TWICE = (5, 2) <= TRANSFORMERS < (5, 5)
WHOLE_LOGITS = {"loss_type": "nll"} if (1, 7) <= TRL < (1, 20) else {}


def tokenizer(**options):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIALS + LETTERS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    defaults = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "chat_template": CHAT_TEMPLATE}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **{**defaults, **options}
    )


def model(seed=0, **options):
    torch.manual_seed(seed)
    shape = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    shape["max_position_embeddings"] = 128  # transformers 4.38 copies a mask of that size squared in every pass.
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**shape, **heads, **tokens, **options}))


def texts(count=24):
    return [" ".join((LETTERS * 2)[i % 26 :][: 4 + i % 9]) + " <eos>" for i in range(count)]


def rows(count=24):
    return Dataset.from_dict({"text": texts(count)})


def cpu_scaler(**options):
    if TORCH < (2, 3):
        pytest.skip("this torch has a gradient scaler for CUDA only")
    return torch.amp.GradScaler("cpu", **options)


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", **{"r": 2, "lora_dropout": 0.1, **options})


def arguments(output_dir, config=STOCK_CONFIG, **options):
    """Quick, quiet settings for the CPU. Takes ``eval_strategy`` on every stack."""
    if "eval_strategy" in options and "eval_strategy" not in STOCK_FIELDS:
        options["evaluation_strategy"] = options.pop("eval_strategy")
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 6,
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_strategy": "steps" if "save_steps" in options else "no",
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return config(output_dir=str(output_dir), **{**defaults, **options})


def build(trainer_class, output_dir, cures_stocks_scale=False, **options):
    """Options that the installed ``SFTTrainer`` takes go to the constructor, and the rest to the config.

    Both trainers are given stock's spelling, and stock's config unless an option is one of ours. Where stock's
    accumulated gradient is too small, ours is left so too unless ``cures_stocks_scale``, to compare the two.
    """
    takes = inspect.signature(trl.SFTTrainer.__init__).parameters
    given = {name: options.pop(name) for name in list(options) if name in takes and name not in STOCK_FIELDS}
    words = options.pop("tokenizer", None) or given.pop("tokenizer", None) or tokenizer()
    given["processing_class" if "processing_class" in takes else "tokenizer"] = words
    if "model" not in given:
        given["model"] = model()
    given.setdefault("train_dataset", rows())
    is_text = "formatting_func" not in given and "text" in (getattr(given["train_dataset"], "column_names", None) or ())
    if "dataset_text_field" not in STOCK_FIELDS:
        given.setdefault("max_seq_length", options.pop("max_length", 64))
        if is_text:
            given.setdefault("dataset_text_field", "text")
    elif STOCK_CONFIG.dataset_text_field is None and is_text:  # trl 0.9 to 0.11
        options.setdefault("dataset_text_field", "text")
    if "max_length" in options and "max_length" not in STOCK_FIELDS:
        options["max_seq_length"] = options.pop("max_length")
    ours = set(options) - STOCK_FIELDS - {"eval_strategy"}
    args = arguments(output_dir, robust_trainer.RobustSFTConfig if ours else STOCK_CONFIG, **options)
    transformers.set_seed(0)
    trainer = trainer_class(args=args, **given)
    if STOCK_DIVIDES_TWICE and not cures_stocks_scale and isinstance(trainer, robust_trainer.RobustSFTTrainer):
        trainer.args.accept_findings = [*(getattr(trainer.args, "accept_findings", None) or ()), "stock_scale_wrong"]
    return trainer


def stock(output_dir, **options):
    return build(trl.SFTTrainer, output_dir, **options)


def ours(output_dir, **options):
    return build(robust_trainer.RobustSFTTrainer, output_dir, **options)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def weights(trainer):
    return torch.cat([parameter.detach().flatten().float() for parameter in trainer.model.parameters()])


def same_weights(one, other):
    return torch.equal(weights(one), weights(other))


def published(folder, net=None):
    """A model as users get it: from a folder that an adapter can name as its base."""
    (model() if net is None else net).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(net):
    with torch.no_grad():
        return net.eval()(input_ids=torch.arange(4, 28).reshape(2, 12)).logits


def held_out():
    """Rows that ``rows`` never has."""
    return Dataset.from_dict({"text": ["z a z <eos>", "y b y c <eos>"]})
