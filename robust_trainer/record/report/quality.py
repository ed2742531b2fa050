"""The page's parts on whether the model got better: what was trained, the sources, the answers and the worst rows."""

from typing import NamedTuple

from ...formats import DESCRIPTION_EVENT, SAMPLES_EVENT, WORST_ROWS_EVENT
from .curves import Curve, number
from .run import RunRecord, listed, mapping

_MOST_PROMPTS = 50


class Compared(NamedTuple):
    """One prompt, with its first and its latest answer. Either may be empty."""

    prompt: object
    before: dict[str, object]
    after: dict[str, object]


def subject(run: RunRecord) -> dict[str, str]:
    """The model and the data, each as a phrase."""
    described = run.last(DESCRIPTION_EVENT)
    model = mapping(described.get("model"))
    data = mapping(described.get("data"))
    of_model = [model.get("name") or model.get("type")]
    if adapter := dict(mapping(model.get("adapter"))):
        kind = adapter.pop("type", "an adapter")
        of_model.append(f"with {kind} ({', '.join(f'{name}={_shown(value)}' for name, value in adapter.items())})")
    sources = [f"{name} ({number(rows):,.0f})" for name, rows in mapping(data.get("sources")).items()]
    names = ", ".join(sources) or data.get("name")
    of_data = [f"{number(data['rows']):,.0f} rows" if "rows" in data else data and "A stream", names and f"of {names}"]
    phrases = {"Model": of_model, "Data": of_data}
    return {title: " ".join(map(str, filter(None, parts))) for title, parts in phrases.items() if any(parts)}


def changed_settings(run: RunRecord) -> dict[str, str]:
    return {name: _shown(value) for name, value in mapping(run.last(DESCRIPTION_EVENT).get("settings")).items()}


def _shown(value: object) -> str:
    return " ".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def sources(run: RunRecord) -> dict[str, tuple[str, str]]:
    """For each source, the course of its training loss and that of its evaluation loss."""
    trained = run.of_sources("loss")
    evaluated = run.of_sources("eval_loss")
    names = sorted({*trained, *evaluated})
    return {name: (_course(trained.get(name), smooths=True), _course(evaluated.get(name), False)) for name in names}


def _course(curve: Curve | None, smooths: bool) -> str:
    values = (curve or Curve()).finite().values
    if len(values) < 2:
        return f"{values[0]:.3g}" if len(values) else "–"
    count = max(len(values) // 10, 1) if smooths else 1
    return f"{values[:count].mean():.3g} → {values[-count:].mean():.3g}"


def answers(run: RunRecord) -> tuple[list[Compared], float, float]:
    """The prompts of the latest answers, and the steps at which the first and the latest were given."""
    events = [event for event in run.of_kind(SAMPLES_EVENT) if any("answer" in sample for sample in _samples(event))]
    if not events:
        return [], 0, 0
    first, *later = events
    before = {str(sample.get("prompt")): sample for sample in _samples(first)}
    latest = _samples(later[-1]) if later else [mapping({"prompt": prompt}) for prompt in before]
    compared = [Compared(sample.get("prompt"), before.get(str(sample.get("prompt")), {}), sample) for sample in latest]
    return compared[:_MOST_PROMPTS], first["step"], events[-1]["step"]


def _samples(event: object) -> list[dict[str, object]]:
    return [mapping(sample) for sample in listed(mapping(event).get("texts"))]


def worst_rows(run: RunRecord) -> list[dict[str, object]]:
    """A mirror's events have no texts."""
    event = run.last(WORST_ROWS_EVENT)
    columns = {name: dict(enumerate(listed(event.get(name)))) for name in ("numbers", "steps", "sources", "texts")}
    return [
        {"loss": number(loss), **{name: values.get(place) for name, values in columns.items()}}
        for place, loss in enumerate(listed(event.get("losses"))[:100])
    ]
