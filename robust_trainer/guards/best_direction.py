"""The guard that keeps the highest loss or error rate from being taken for the best."""

import re

from ..checkpoints.resume_point import early_stoppers
from ..compat.preparation import evaluates
from .base import Guard

_LOWER_IS_BETTER = re.compile(r"loss(es)?|perplexity|ppl|nll|wer|cer|err(ors?)?|r?mse|mae")
# With one of these the name is another measure's, or the loss is turned round.
_HIGHER_IS_BETTER = re.compile(
    r"neg\w*|minus|inv(erse|erted)?|no|non|without|free|win|reduction|improvement|gain|drop|decrease"
    r"|acc(uracy)?|f|precision|recall|auc|bleu|rouge\w*|match|reward"
)
# These may follow the name of a loss, and leave it one.
_QUALIFIER = re.compile(
    r"rate|score|mean|avg|average|median|total|all|norm(ali[sz]ed)?|ortho|pct|percent|per|token|word|char"
    r"|val|valid(ation)?|dev|test|eval"
)


def _words_after_the_loss(metric: str) -> list[str] | None:
    """The words that follow a loss or an error rate in a metric's name. None if it names no such thing."""
    words = re.findall(r"[a-z]+", metric.lower())
    places = [place for place, word in enumerate(words) if _LOWER_IS_BETTER.fullmatch(word)]
    is_negated = re.search(r"(^|_)1?-|(^|_)1/", metric)
    if not places or is_negated or any(map(_HIGHER_IS_BETTER.fullmatch, words)):
        return None
    return words[places[-1] + 1 :]


class BestDirection(Guard):
    """Corrects a ``greater_is_better`` that stock has guessed wrongly, and refuses one that was given so."""

    name = "checkpoints"

    def choose_start(self, request: bool | str) -> bool | str:
        """The cures of the run are known by now, and its settings are not yet recorded."""
        args = self.trainer.args
        metric = args.metric_for_best_model or ""
        is_guessed = getattr(args, "_guessed_greater", False)
        is_consulted = evaluates(args) and (args.save_strategy != "no" or early_stoppers(self.trainer))
        following = _words_after_the_loss(metric)
        if following is None or not is_consulted or not (args.greater_is_better or is_guessed):
            return request
        is_certain = all(map(_QUALIFIER.fullmatch, following))
        message = f"The highest {metric} would be taken for the best, as greater_is_better is True."
        if is_certain and is_guessed:
            # Not by assignment, after which a second train() would take the value for the user's.
            vars(args)["greater_is_better"] = not self.findings.cure("best_is_worst", message)
        else:
            message += " Set greater_is_better=False to keep the lowest."
            self.findings.add("best_is_worst", message, certain=is_certain)
        return request

    def before_train(self) -> None:
        self.findings.enforce(self.session.ranks)
