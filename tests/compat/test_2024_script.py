"""A script as it was written for transformers 4.38 and trl 0.7, with only its imports changed."""

import pytest
import torch
import transformers
import trl
from datasets import Dataset

import robust_trainer
from tests import tiny

pytestmark = pytest.mark.contract

QUESTIONS = ["a b c", "d e", "f", "g h i j k l m"]
ANSWERS = ["n o", "p q <eos>", "r s t u", "v w x y z"]
# What stock trains on with those versions: no prompt, no added EOS, and the last row cut at 12 tokens.
TOKENS = ["n o", "p q <eos>", "r s t u", "v w x"]


def script(folder, tokenizer, TrainingArguments, SFTTrainer, DataCollatorForCompletionOnlyLM, text_field=True):
    seen = []

    class TeamTrainer(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
            logits, labels = outputs.logits[:, :-1], inputs["labels"][:, 1:]
            loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)
            if model.training:
                seen.extend(" ".join(self.tokenizer.convert_ids_to_tokens(row[row != -100])) for row in labels)
            return (loss, outputs) if return_outputs else loss

    def format_rows(rows):
        return [f"<user> {rows['q'][i]} <assistant> {rows['a'][i]}" for i in range(len(rows["q"]))]

    data = Dataset.from_dict({"q": QUESTIONS, "a": ANSWERS})
    data = data.add_column("body", format_rows(data[:]))
    args = TrainingArguments(
        output_dir=str(folder),
        evaluation_strategy="epoch",
        overwrite_output_dir=True,
        warmup_ratio=0.0,
        group_by_length=True,
        logging_dir=str(folder / "logs"),
        save_safetensors=True,
        no_cuda=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        learning_rate=1.0,
        optim="sgd",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = TeamTrainer(
        model=tiny.model(),
        args=args,
        train_dataset=data,
        eval_dataset=data,
        tokenizer=tokenizer,
        data_collator=DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=tokenizer),
        max_seq_length=12,
        packing=False,
        dataset_num_proc=1,
        **({"dataset_text_field": "body"} if text_field else {"formatting_func": format_rows}),
    )
    trainer.train()
    return trainer, sorted(seen)


def with_our_imports(folder, tokenizer, **options):
    ours = robust_trainer.RobustSFTConfig, robust_trainer.RobustSFTTrainer
    return script(folder, tokenizer, *ours, robust_trainer.DataCollatorForCompletionOnlyLM, **options)


def by_hand():
    """One SGD step on the mean of the rows' mean losses."""
    model, words, losses = tiny.model(), tiny.tokenizer(), []
    for question, answer in zip(QUESTIONS, TOKENS, strict=True):
        ids = torch.tensor(words(f"<user> {question} <assistant> {answer}")["input_ids"])
        count = len(answer.split())
        logits = model(ids[None], attention_mask=torch.ones_like(ids[None])).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[-count - 1 : -1], ids[-count:]))
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), torch.cat([(one - one.grad).detach().flatten() for one in model.parameters()])


@pytest.mark.parametrize("text_field", [True, False])
def test_it_trains_the_same_tokens_at_the_same_scale(tmp_path, text_field):
    trainer, seen = with_our_imports(tmp_path, tiny.tokenizer(), text_field=text_field)
    loss, weights = by_hand()
    assert seen == TOKENS
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, abs=1e-3)
    torch.testing.assert_close(tiny.weights(trainer), weights)


def test_padding_with_eos_no_longer_masks_it(tmp_path):
    _, seen = with_our_imports(tmp_path, tiny.tokenizer(pad_token="<eos>"))
    assert seen == TOKENS


def test_stock_agrees_in_2024_and_fails_later(tmp_path):
    collator = getattr(trl, "DataCollatorForCompletionOnlyLM", robust_trainer.DataCollatorForCompletionOnlyLM)
    stock = transformers.TrainingArguments, trl.SFTTrainer, collator
    if tiny.TRANSFORMERS >= (4, 46):
        with pytest.raises(TypeError, match="unexpected keyword argument"):
            script(tmp_path, tiny.tokenizer(), *stock)
        return
    trainer, seen = script(tmp_path / "stock", tiny.tokenizer(), *stock)
    assert seen == TOKENS
    assert tiny.same_weights(trainer, with_our_imports(tmp_path / "ours", tiny.tokenizer())[0])
