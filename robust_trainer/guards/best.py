"""The guard that says when the checkpoint that is called the best may not be."""

import logging
from pathlib import Path

from ..storage.base import step_of
from .base import Guard

_REMEDY = "Set eval_steps and save_steps to one number that divides max_steps, or evaluate and save by epoch."


class BestModel(Guard):
    """Warns if the best checkpoint is not the best-scoring step. It leaves stock's choice as it is."""

    name = "checkpoints"

    def on_train_end(self) -> None:
        args = self.trainer.args
        state = self.trainer.state
        metric = f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"
        sign = 1 if args.greater_is_better else -1
        rows = [row for row in state.log_history if isinstance(row.get(metric), int | float) and row.get("step")]
        scores = {row["step"]: row[metric] for row in rows if row[metric] == row[metric]}
        if not scores or not (args.load_best_model_at_end or state.best_model_checkpoint):
            return
        if args.greater_is_better and metric.endswith("_loss"):
            message = f"greater_is_better=True makes the highest {metric} the best. Unset it, to keep the lowest."
            self.findings.add("best_is_worst", message)
        top = max(scores, key=lambda step: sign * scores[step])
        last = state.global_step
        chosen = step_of(Path(state.best_model_checkpoint or "").name)
        if chosen is None and top != last:
            message = (
                f"No checkpoint is the best, so the model keeps the last step's weights. {metric} was best at step "
                f"{top}, which was not saved. {_REMEDY}"
            )
            self.findings.add("best_unsaved", message)
        elif chosen in scores and scores[chosen] != scores[top]:
            if top == last or state.best_metric != scores[chosen]:
                message = (
                    f"The best checkpoint is checkpoint-{chosen}, with {metric}={scores[chosen]:.4g}, but step {top} "
                    f"scored {scores[top]:.4g} and was not saved as a candidate. {_REMEDY}"
                )
                self.findings.add("best_unsaved", message)
        elif chosen and last > max(scores):
            message = (
                f"The best checkpoint is checkpoint-{chosen}, but the last step, {last}, was never evaluated and may "
                f"be better. {_REMEDY}"
            )
            if chosen == max(scores):  # It was still improving.
                self.findings.add("last_not_evaluated", message)
            else:
                self.events.report("last_not_evaluated", message, logging.INFO)
