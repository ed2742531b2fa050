"""``robust-trainer check``: a dry run of an ``sft`` command, its findings, and a plan of the real run."""

import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING

from ..findings import Found, Policy, row_of
from ..record.messages import say
from ..storage.files import strict_json
from .sft import build_trainer

if TYPE_CHECKING:
    from ..dry_run import RunPlan

# A trainer that pushes creates its repository when it is built.
_LEFT_OUT = {"push_to_hub": False, "checkpoint_mirror": None, "plot_loss": False, "save_every_minutes": None}


def check(argv: list[str]) -> int:
    as_json = "--json" in argv
    with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
        trainer = build_trainer([word for word in argv if word != "--json"], **_LEFT_OUT)
        # Only now, because the config file's env block has to be set before torch is imported.
        from ..dry_run import dry_run
        from ..mixin import session_of

        plan = dry_run(trainer)
    session = session_of(trainer)
    found = session.findings.found
    warnings = sum(case.policy is Policy.WARN for case in found)
    if not trainer.is_local_process_zero():
        return 0
    if as_json:
        findings = [{"name": case.name, "policy": case.policy.value, "message": case.message} for case in found]
        whole = {"plan": dataclasses.asdict(plan), "findings": findings, "guards": session.last_guard_report}
        say(strict_json({**whole, "warnings": warnings}))
        return 0
    for name, state in session.last_guard_report.items():
        if state != "active":
            say(f"The {name} guard is {state if state == 'disabled' else f'inactive: {state}'}.")
    say("\n".join([*map(_finding_line, found), *_plan_lines(plan)]))
    counted = "1 warning" if warnings == 1 else f"{warnings} warnings"
    say(f"The config and the data are ready to train, with {counted}. Nothing was saved.")
    return 0


def _finding_line(case: Found) -> str:
    row = row_of(case.name)
    return f"{case.policy.value:6}{case.name}: {row.meaning if row else case.message}"


def _plan_lines(plan: "RunPlan") -> list[str]:
    from ..record.report.answers import duration

    figures = {
        "steps": f"{plan.steps:,}",
        "tokens": "unknown" if plan.tokens is None else f"{plan.tokens:,}",
        "longest row": "unknown" if plan.longest_row is None else f"{plan.longest_row:,} tokens",
        "peak memory": f"about {plan.memory_bytes / 1e9:.3g} GB",
        "time": f"about {duration(plan.seconds)}",
        "disk": f"about {plan.disk_bytes / 1e9:.3g} GB",
    }
    return ["Plan", *(f"  {name:<16}{figure}" for name, figure in figures.items())]
