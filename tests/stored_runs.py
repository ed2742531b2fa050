"""The script of the runs in ``fixtures/format1_lora``. Its paths are relative to the working directory."""

import torch
import transformers

from tests import tiny


class StepCounter(transformers.TrainerCallback):
    """A team's own state, which is right at the end only if it came through every checkpoint."""

    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


def lora_run(output_dir="run", mirror="file://mirror", callbacks=()):
    """Returns the trainer, and its registered state."""
    rows = tiny.rows(32).map(lambda row: tiny.tokenizer()(row["text"]), remove_columns=["text"])
    counter = StepCounter()
    trainer = tiny.ours(
        output_dir,
        model=transformers.AutoModelForCausalLM.from_pretrained("base"),
        train_dataset=rows,
        peft_config=tiny.lora(lora_dropout=0.0),
        callbacks=[counter, *callbacks],
        gradient_accumulation_steps=2,
        save_steps=100,
        fast_steps=True,
        checkpoint_mirror=mirror,
    )
    trainer.register_state("counter", counter)
    return trainer, counter


def adapter_weights(trainer):
    return torch.cat([one.detach().flatten() for one in trainer.model.parameters() if one.requires_grad])
