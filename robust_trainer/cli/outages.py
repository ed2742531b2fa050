"""Tells a hub that is down from a name that is wrong, since a scheduler retries the one and gives up on the other."""

from collections.abc import Iterator

from ..errors import RobustTrainerError
from .settings import one_line

# Of Python, requests and httpx, which share no base class.
_LOST = {"ConnectionError", "TimeoutError", "Timeout", "TransportError"}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_outage(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None:
        return status == 429 or status >= 500
    return any(kind.__name__ in _LOST for kind in type(error).__mro__)


def raise_if_outage(error: BaseException) -> None:
    """Raises an error that exits with 1 if this one came from an outage.

    The libraries wrap both kinds in the same errors, so the whole chain is read.
    """
    chain = list(_chain(error))
    is_offline = any("OfflineModeIsEnabled" in f"{type(link).__name__} {link}" for link in chain)
    if not is_offline and (cause := next(filter(_is_outage, reversed(chain)), None)):
        message = f"The hub can't be reached ({one_line(cause)}). The options may well be right: run again later."
        raise RobustTrainerError(message) from error
