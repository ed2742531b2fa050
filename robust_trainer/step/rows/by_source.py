"""The loss of each source, as a mean over its labels."""

from collections.abc import Iterable, Mapping, Sequence

Sums = Mapping[str, Sequence[float]]  # The summed loss and the number of labels, by the source's name.

MOST_SOURCES = 100
TOO_MANY = (
    f"No loss is logged for each source, as that column holds texts or too many values. Give rows of a kind one short "
    f"name, and have at most {MOST_SOURCES} kinds."
)


def added(sums: Sums, more: Iterable[tuple[str, Sequence[float]]]) -> dict[str, Sequence[float]]:
    total = dict(sums)
    for name, (loss, labels) in more:
        before = total.get(name, (0.0, 0))
        total[name] = (before[0] + loss, before[1] + labels)
    return total


def means(of_ranks: Iterable[Sums], prefix: str) -> dict[str, float]:
    total = added({}, (item for sums in of_ranks for item in sums.items()))
    return {f"{prefix}/{name}": loss / labels for name, (loss, labels) in sorted(total.items()) if labels}
