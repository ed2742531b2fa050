"""Small trained runs, and what a user does with their export."""

import torch
import transformers

from robust_trainer.cli import main
from tests import tiny

TOKENS = torch.arange(32).reshape(2, 16)


def small_model(**options):
    """Its few positions keep the sample answers short."""
    return tiny.model(**{"max_position_embeddings": 16, **options})


def base(folder, dtype=torch.float32, **options):
    """A model that has a name, because it was loaded from a folder."""
    small_model(**options).to(dtype).save_pretrained(folder / "base")
    return load(folder / "base")


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"torch_dtype": "auto", **options})


def train(folder, **options):
    if "model" not in options:
        options["model"] = small_model()
    return tiny.trained(
        tiny.ours(folder / "run", **{"max_steps": 2, "save_steps": 2, "learning_rate": 3e-2, **options})
    )


def saved(model, folder):
    """What ``save_model()`` leaves."""
    model.save_pretrained(folder / "run")
    tiny.tokenizer().save_pretrained(folder / "run")
    return model


def export(folder, *options, run="run", to="out"):
    return main(["export", str(folder / run), "--to", str(folder / to), *map(str, options)])


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=tokens).logits.float()


def assert_same(exported, trained, tokens=TOKENS):
    torch.testing.assert_close(logits(exported, tokens), logits(trained, tokens), atol=1e-5, rtol=1e-4)


def assert_nothing_written(folder):
    assert not (folder / "out").exists() and not list(folder.glob(".*"))
