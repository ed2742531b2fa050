"""Checks that the reloaded export is the checkpoint's model."""

from typing import Any

import torch
import xxhash

from ..errors import RobustTrainerError
from ..record.messages import logger
from . import heads

# Rounding alone stays below these. Sums in another order differ by far more than float32's epsilon.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_CHUNK = 1 << 18


def mismatch(cause: str, remedy: str = "") -> RobustTrainerError:
    return RobustTrainerError(
        f"The export would not be the trained model: {cause}. Nothing was written. {remedy}".strip()
    )


def _distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The error of the logits as a share of their spread. A shift of all of a position's logits changes nothing."""
    error = sum((row.float() - other_row).std().item() for row, other_row in zip(expected, actual, strict=True))
    return error / (sum(row.float().std().item() for row in expected) or 1)


def _digests(model: Any) -> dict[str, str]:
    """A digest of each weight's values, since transformers holds some weights in float32 whatever was saved."""
    found = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        digest = xxhash.xxh3_64()
        for chunk in weight.detach().reshape(-1).split(_CHUNK):
            digest.update(chunk.float().numpy())
        found[name] = digest.hexdigest()
    return found


class Reference:
    """The outputs and digests of the checkpoint's model, to compare the export with.

    The model itself is gone by the time that the export is loaded. With ``will_merge``, the comparison also warns of
    an adapter that the merge has rounded away.
    """

    def __init__(self, model: Any, tokens: list[int], will_merge: bool) -> None:
        heads.require_tokens(model)
        rows = model.get_input_embeddings().weight.shape[0]
        positions = getattr(model.config, "max_position_embeddings", None) or len(tokens)
        self.dtype: torch.dtype = model.dtype
        self._probe = torch.tensor([[token for token in tokens if token < rows][-positions:]])
        self._logits = heads.outputs(model, self._probe)
        self._weights: dict[str, str] = {}
        self._adapters_effect = 0.0
        if not all(row.isfinite().all() for row in self._logits):
            raise RobustTrainerError(
                "The model's outputs are not finite, so it is not exported. Name an earlier checkpoint."
            )
        if will_merge and hasattr(model, "disable_adapter"):
            with model.disable_adapter():
                self._adapters_effect = _distance(self._logits, heads.outputs(model, self._probe))

    def note_weights(self, model: Any) -> None:
        """Notes the weights that are about to be saved.

        They must come back exactly, where outputs can only be close.
        """
        self._weights = _digests(model)

    def compare(self, model: Any) -> str:
        """Returns a sentence on how close the reloaded model is, or raises on a mismatch."""
        reloaded = _digests(model) if self._weights else {}
        if changed := [name for name, digest in self._weights.items() if reloaded.get(name) != digest]:
            raise mismatch(f"{len(changed)} weights load with other values than were saved, among them {changed[0]}")
        tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in (torch.float32, self.dtype, model.dtype))
        distance = _distance(self._logits, heads.outputs(model, self._probe))
        is_rounded = tolerance > _TOLERANCES[torch.float32]
        if not distance <= tolerance:
            remedy = (
                "Try --dtype float32, or for an adapter --no-merge."
                if is_rounded
                else "For an adapter, try --no-merge."
            )
            raise mismatch(
                f"its logits differ from the checkpoint's by {distance:.2g}, over the limit of {tolerance:g}", remedy
            )
        if model.dtype != torch.float32 and 0 < self._adapters_effect < 2 * distance:
            logger.warning(
                f"The adapter moves the logits by only {self._adapters_effect:.2g}, and rounding moves them by "
                f"{distance:.2g}. To keep all that it learned, pass --dtype float32 or --no-merge."
            )
        return f"Reloaded, its logits differ from the checkpoint's by {distance:.2g} (the limit is {tolerance:g})."
