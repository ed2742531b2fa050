"""Turns a run into a model that plain transformers loads, and proves that it is the trained one."""

from pathlib import Path

import transformers

from ..record.messages import say
from . import adapter, heads, memory, models
from .base import Loading
from .choose import choose, unchanged
from .comparison import Reference, mismatch
from .draft import drafting, writing
from .samples import Samples
from .source import Request, Source, reading


def export(request: Request) -> None:
    """Writes the run's model to the target, which appears whole and checked, or not at all."""
    memory.return_tensors_at_once()
    with drafting(request.target) as (draft, scratch):
        choice = choose(request.run)
        say(f"Exporting {choice.folder}, {choice.why}.")
        with unchanged(choice.folder):
            source = Source(choice, request, scratch)
            samples = _write_tokenizer(source, draft)
            memory.give_back()
            reference, loading = _write_model(source, samples.probe(), draft)
        memory.give_back()
        model = adapter.reload(source, draft, loading) if source.stays_apart else models.reload(draft, source)
        say(reference.compare(model))
        if heads.generates(model):
            for text in samples.answers(model, draft):
                say(text)
    say(f"\nExported to {request.target}")


def _write_tokenizer(source: Source, draft: Path) -> Samples:
    """Saves the tokenizer and checks it. From here on, the source's tokenizer is the one that was loaded back."""
    with writing(source.request.target):
        source.save_tokenizer(draft)
    expected = Samples(source.run, source.tokenizer).tokens(), source.tokenizer.chat_template
    with reading("The exported tokenizer"):
        source.tokenizer = transformers.AutoTokenizer.from_pretrained(str(draft), **source.trust)
    samples = Samples(source.run, source.tokenizer)
    if (samples.tokens(), source.tokenizer.chat_template) != expected:
        raise mismatch("its tokenizer or chat template loads back changed")
    return samples


def _write_model(source: Source, probe: list[int], draft: Path) -> tuple[Reference, Loading]:
    """Saves the model. Returns what to compare the export with, and how to load an adapter's base.

    The model lives only in here, so that it is gone when the export is loaded.
    """
    request = source.request
    if source.adapter_config:
        model, loading = adapter.load(source)
    else:
        model = models.load_trained(source)
        loading = Loading(model.dtype)
    reference = Reference(model, probe, will_merge=request.merge and request.dtype is not None)
    generation = source.generation_settings(model) if heads.generates(model) else None
    if not source.stays_apart:
        if source.adapter_config:
            model = adapter.merged(model, request.dtype)
        models.cast(model, request.dtype)
        reference.note_weights(model)
    with writing(request.target):
        if source.stays_apart:
            adapter.save(model, source, draft)
        else:
            models.save(model, draft)
        if generation:
            (draft / transformers.utils.GENERATION_CONFIG_NAME).write_text(generation, encoding="utf-8")
    return reference, loading
