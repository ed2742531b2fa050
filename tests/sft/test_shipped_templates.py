"""Every chat template that trl ships, against one plain row for each answer."""

import contextlib
from pathlib import Path

import jinja2
import pytest
import torch
import trl
from tokenizers import Tokenizer, models, normalizers

from robust_trainer.compat import mends
from robust_trainer.compat.completions import PaddingCollator
from robust_trainer.compat.tool_calls import CallCare, probed_call
from robust_trainer.sft.served.encoder import Encoder
from robust_trainer.sft.served.rows import ServedRows
from robust_trainer.sft.served.sequences import Sequencer
from tests import tiny
from tests.sft import chats
from tests.sft.chats import answer, user

TEMPLATES = [
    path for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja")) if "_training" not in path.name
]
RESULT = {"role": "tool", "content": "Sunny.", "name": "look_up", "tool_call_id": "call00001"}
REASONED = [
    user("One?"),
    answer("Uno.", reasoning_content="Hm."),
    user("Two?"),
    answer("Dos.", reasoning_content="Ah."),
]
CALLING = [user("One?"), probed_call(), RESULT, answer("Uno.")]


def gradient(net, rows):
    batch = PaddingCollator(0)(rows)
    return torch.autograd.grad(net(**batch).loss, net.lm_head.weight)[0]


@pytest.mark.slow
@pytest.mark.skipif(not TEMPLATES, reason="this trl ships no templates")
def test_each_answer_follows_its_served_prompt_and_gives_the_gradient_of_its_own_row():
    net = tiny.model(vocab_size=384, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    as_plain_rows = 0
    for path in TEMPLATES:
        words = chats.tokenizer(path.read_text(), eos="<eos>")
        sequencer = Sequencer(words, CallCare.of(None, words), trains_prompts=False, trains_last_space=True)
        for turns in (REASONED, CALLING):
            with contextlib.suppress(jinja2.TemplateError if turns is CALLING else ()):  # It takes no tools.
                as_plain_rows += check(path.stem, net, words, sequencer, turns)
    assert as_plain_rows > len(TEMPLATES)


def check(name, net, words, sequencer, turns):
    """Returns whether trl's prompt and completion would have been the reference as they are."""
    batch = ServedRows(sequencer, slice(None), "")._rows({"messages": [turns]})
    rows = mends.expanded({column: values[0] for column, values in batch.items()})
    rows = [{"input_ids": row["input_ids"], "labels": labels_of(row)} for row in rows]
    plain = []
    are_all_plain = True
    for at, exchange in zip((1, 3), sequencer.chat({"messages": turns}).exchanges, strict=True):
        prompt = sequencer.template.render(sequencer.mended(turns[:at]), {}, as_prompt=True)
        whole = sequencer.template.render(sequencer.mended(turns[: at + 1]), {})
        assert exchange.prompt == prompt, name
        assert turns[at]["content"] in exchange.answer, name
        assert exchange.loses_reasoning or exchange.reasoning in exchange.answer, name
        assert exchange.answer.rstrip().endswith(tuple(sequencer.template.markers)), name
        assert not any(text in exchange.answer for text in ("One?", "Two?", "Sunny.")), name
        are_all_plain &= prompt + exchange.answer == whole
        asked, answered = words([prompt, exchange.answer])["input_ids"]
        plain.append({"input_ids": asked + answered, "labels": [-100] * len(asked) + answered})
    torch.testing.assert_close(gradient(net, rows), gradient(net, plain), msg=name)
    return are_all_plain


def labels_of(row):
    return [token if mark else -100 for token, mark in zip(row["input_ids"], row["assistant_masks"], strict=True)]


def test_an_answer_that_would_merge_with_its_prompt_gets_no_space_of_sentencepieces():
    vocabulary = {piece: number for number, piece in enumerate(["▁", "a", "\n", "▁a"])}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")]))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    words = type(tiny.tokenizer())(tokenizer_object=core)
    assert words.tokenize("a") == ["▁a"]
    assert words.convert_ids_to_tokens(Encoder(words, []).continuation("a")) == ["a"]
