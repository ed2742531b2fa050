"""Conversations, chat templates, and a tokenizer of single bytes, with which the trained text can be read back."""

import re

import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Only the last answer keeps its reasoning.
FORGETFUL = PLAIN.replace(
    "{{ m.content }}", "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
)
_SPECIAL = re.compile(
    r"""<[|｜][^<>\s'"{]*>|<[^<>\s'"}]*[|｜]>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|</s>"""
)


def tokenizer(template, eos="<|end|>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({*_SPECIAL.findall(template), "<|user|>", "<|assistant|>"}))
    names = {"pad_token": "<pad>", "eos_token": eos, "bos_token": "<bos>", "chat_template": template}
    options = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names, **options)


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments):
    return answer("", tool_calls=[{"type": "function", "function": {"name": "run", "arguments": arguments}}])


def reasoned(number, answers=2):
    pairs = [(user(f"q{number}.{k}"), answer(f"a{k}", reasoning_content=f"r{number}")) for k in range(answers)]
    return [turn for pair in pairs for turn in pair]


def table(conversations, **columns):
    return Dataset.from_dict({"messages": conversations, **columns})


def options(template, conversations, **more):
    """For ``tiny.ours`` and ``tiny.stock``."""
    words = tokenizer(template)
    net = tiny.model(vocab_size=320, pad_token_id=words.pad_token_id, eos_token_id=words.eos_token_id)
    rows = table(conversations) if isinstance(conversations, list) else conversations
    return {"tokenizer": words, "model": net, "train_dataset": rows, "max_length": 128, **more}


def as_text(words, ids, labels):
    """A sequence with each trained part in brackets."""
    marked = torch.nn.functional.pad((labels >= 0).int(), (1, 1)).diff().nonzero().flatten().tolist()
    parts = [words.decode(part) for part in ids.tensor_split(marked)]
    return "".join(f"[{part}]" if place % 2 else part for place, part in enumerate(parts)).replace("<pad>", "")


def batches(trainer, loader=None):
    """The text of each batch of one epoch."""
    loader = trainer.get_train_dataloader() if loader is None else loader
    words = trainer.processing_class
    return [[as_text(words, *pair) for pair in zip(one["input_ids"], one["labels"], strict=True)] for one in loader]
