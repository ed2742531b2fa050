import html
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from robust_trainer import ConfigError, RobustTrainerError
from robust_trainer.formats import EVENTS_FILE, LOG_FILE, STATUS_FILE
from robust_trainer.record.report import write_loss_plots, write_report
from robust_trainer.record.report.answers import did_it_finish, what_happened, what_next
from robust_trainer.record.report.page import MARKS
from robust_trainer.record.report.plots import draw
from robust_trainer.record.report.run import read_run
from robust_trainer.record.report.verdict import is_it_sound
from robust_trainer.record.status import StatusFile, describe_error
from robust_trainer.storage.files import write_json
from robust_trainer.storage.rows import append_row

MARKUP = "</pre></title><b id=leak>bold</b> {{ 7 * 7 }} & $\\oops$"
COMMAND = ["python", "my script.py", "--note", "it's $HOME; *", "--hub_token", "***"]


def log(folder, step, **row):
    append_row(folder / LOG_FILE, {"current_steps": step, "total_steps": 20, **row})


def event(folder, kind, step=0, **keys):
    row = {"format_version": 1, "time": 1.7e9, "attempt": 1, "level": "warning", "message": f"A {kind}."}
    append_row(folder / EVENTS_FILE, {**row, "kind": kind, "step": step, **keys})


def checkpoint(step, verdict="verified", finite=True, problems=()):
    facts = {"verdict": verdict, "problems": list(problems), "bytes": 1234, "weights_finite": finite}
    return {"name": f"checkpoint-{step}", "step": step, **facts}


def our_run(folder, steps=20, **status):
    fields = {"state": "finished", "step": steps, "max_steps": 20, "command": COMMAND, "versions": {"trl": "0.12.1"}}
    StatusFile(folder, writes=True).write(**{**fields, **status})
    event(folder, "started", fresh=True, versions={"trl": "0.11.4"})
    for step in range(1, steps + 1):
        log(folder, step, loss=4 - step / 10, grad_norm=1.5, learning_rate=1e-4 / step)
        if step % 10 == 0:
            log(folder, step, eval_loss=4 - step / 20)
    return folder


def state_file(folder, history, step, max_steps=20):
    folder.mkdir(exist_ok=True)
    state = {"global_step": step, "max_steps": max_steps, "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def section(page, name):
    markup = re.search(f'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def drawn(run, key):
    return {line.get_label(): line for line in draw(run, {key: run.curves[key]}).axes[0].lines}


@pytest.mark.parametrize(
    ("status", "headline", "command"),
    [
        ({"state": "finished", "step": 20}, "Yes", ["robust-trainer", "export"]),
        ({"state": "finished", "stopped_early": True}, "Yes, early", ["robust-trainer", "export"]),
        ({"state": "running"}, "Still running", ["robust-trainer", "status"]),
        ({"state": "interrupted", "signal": "SIGTERM"}, "No, it was interrupted", COMMAND),
        ({"state": "failed", "error": {"type": "KeyError"}}, "No, it failed", COMMAND),
    ],
)
def test_each_ending_has_its_answer_and_a_quoted_command(tmp_path, status, headline, command):
    folder = our_run(tmp_path / "it's a $run", steps=12, **status)
    run = read_run(folder, [checkpoint(8)])
    assert did_it_finish(run).headline == headline
    target = ["--to", str(folder / "export")] if "export" in command else []
    assert shlex.split(what_next(run).command) == (command if command is COMMAND else [*command, str(folder), *target])


def test_the_next_step_after_an_open_finding_is_its_remedy(tmp_path):
    event(our_run(tmp_path), "preflight_finding", finding="answers_cut", message="Raise max_length.")
    answer = what_next(read_run(tmp_path, [checkpoint(20)]))
    assert (answer.headline, answer.command) == ("Mend answers_cut, and train again", "")
    assert answer.detail.startswith("Raise max_length.")


def test_a_killed_run_resumes_from_its_last_usable_checkpoint(tmp_path):
    our_run(tmp_path, steps=13, state="running", world_size=2)
    write_json(tmp_path / STATUS_FILE, {**json.loads((tmp_path / STATUS_FILE).read_text()), "heartbeat": 1.0})
    with (tmp_path / LOG_FILE).open("a") as file:
        file.write('{"current_steps": 14, "lo')
    run = read_run(tmp_path, [checkpoint(12, "unfinished", None), checkpoint(4), checkpoint(8, "damaged", None)])
    assert (did_it_finish(run).headline, len(run.curves["loss"])) == ("No, it was killed", 13)
    answer = what_next(run)
    assert answer.headline == "Resume from checkpoint-4"
    assert all(words in answer.detail for words in ("resume_from_checkpoint=True", "launcher", "***"))


def test_without_verdicts_the_status_names_the_checkpoint(tmp_path):
    (our_run(tmp_path, state="interrupted", last_checkpoint="checkpoint-8") / "checkpoint-8").mkdir()
    page = write_report(tmp_path, []).read_text()
    assert "Resume from checkpoint-8" in page and "checkpoint-8 unchecked" in section(page, "checkpoints")


def test_our_command_is_told_where_to_resume_when_repeating_it_would_not_do(tmp_path):
    command = ["python", "/bin/robust-trainer", "sft", "--overwrite_output_dir"]
    our_run(tmp_path, state="interrupted", command=command)
    assert shlex.split(what_next(read_run(tmp_path, [checkpoint(8)])).command)[4:] == [
        "--resume_from_checkpoint",
        "true",
    ]
    spoiled = read_run(tmp_path, [checkpoint(8), checkpoint(16, finite=False)])
    assert shlex.split(what_next(spoiled).command)[4:] == ["--resume_from_checkpoint", str(tmp_path / "checkpoint-8")]


@pytest.mark.parametrize("odd", ["null", "[1]", "7", '{"loss": 1.0, "current_st', '{"current_steps": "x"}', "{}", ""])
@pytest.mark.parametrize("before", [0, 5, 99])
def test_an_odd_line_anywhere_costs_only_itself(tmp_path, odd, before):
    log(our_run(tmp_path), 21, loss=None)
    lines = (tmp_path / LOG_FILE).read_text().splitlines()
    (tmp_path / LOG_FILE).write_text("\n".join([*lines[:before], odd, *lines[before:]]))
    curves = read_run(tmp_path, []).curves
    np.testing.assert_array_equal(curves["loss"].values, [*(4 - step / 10 for step in range(1, 21)), math.nan])
    assert curves["eval_loss"].steps.tolist() == [10, 20]


def test_the_page_holds_every_section(tmp_path):
    try:
        raise KeyError("no such column")
    except KeyError as error:
        our_run(tmp_path, state="failed", error=describe_error(error, rank=1))
    summary = {"rows_read": 1200, "rows_dropped": None, "trained_share": 0.25, "example": [["Q", False], ["A", True]]}
    event(tmp_path, "preflight_finding", finding="no_eos", message="Mended since.")
    event(tmp_path, "preflight", summary=summary, attempt=2)
    event(tmp_path, "preflight_finding", finding="truncated", message="9 rows are cut.", attempt=2)
    event(tmp_path, "setting_changed", 8, setting="learning_rate", was=0.1, now=0.2, applies=False)
    event(tmp_path, "rollback", 15, steps_lost=7, seconds=180)
    event(tmp_path, "step_skipped", 3, seconds=1.5)
    event(tmp_path, "step_skipped", 4, seconds=2)
    page = write_report(tmp_path, [checkpoint(8), checkpoint(16, "damaged", None, ["a file is short"])]).read_text()
    assert page.count('src="data:image/svg+xml') == 4 and not re.search('(src|href)="(?!data:)', page)
    assert "on rank 1" in section(page, "error") and 'raise KeyError("no such column")' in section(page, "error")
    assert "checkpoint-16 a file is short damaged not checked" in section(page, "checkpoints")
    assert "Skipped step 2 – 3.5 s Rollback 1 7 3.0 min" in section(page, "costs")
    assert "Rows read 1,200 Tokens trained on 25.0% truncated 9 rows are cut." in section(page, "preflight")
    assert "Q<mark>A</mark>" in page and "Mended" not in page
    assert "trl 0.12.1 began with 0.11.4" in section(page, "versions")
    assert "learning_rate 8 0.1 0.2 no" in section(page, "settings")


def test_every_kind_of_event_is_marked_at_its_step(tmp_path):
    our_run(tmp_path)
    steps = {kind: 2 + index for index, kind in enumerate(MARKS) if kind != "not_finite"}
    for kind, step in steps.items():
        event(tmp_path, kind, step)
    run = read_run(tmp_path, [])
    axes = draw(run, {"loss": run.curves["loss"]}).axes[0]
    places = {line.get_label(): line.get_xdata()[0] for line in axes.lines if line.get_label() != "loss"}
    places |= {lines.get_label(): lines.get_segments()[0][0, 0] for lines in axes.collections}
    assert places == {MARKS[kind][0]: step for kind, step in steps.items()}


def test_events_of_an_earlier_run_are_left_out(tmp_path):
    event(tmp_path, "rollback", 5)
    our_run(tmp_path)
    event(tmp_path, "spike", 5)
    assert what_happened(read_run(tmp_path, [])).detail == "0.0 s lost to 1 spike."


@pytest.mark.parametrize(
    ("row", "checkpoints", "headline"),
    [
        ({"loss": 1.9}, [checkpoint(20)], "Yes"),
        ({"loss": 1.9}, [], "Yes, by its log"),
        ({"loss": None, "grad_norm": None, "skipped_steps": 1}, [checkpoint(20)], "Yes"),
        ({"loss": None}, [], "No"),
        ({"loss": 0.0, "grad_norm": None}, [checkpoint(10)], "No"),
        ({"loss": 1.9}, [checkpoint(10), checkpoint(20, finite=False)], "No"),
        ({"loss": 0.0}, [], "Doubtful"),
        ({"loss": 1.9, "grad_norm": None}, [], "Doubtful"),
        ({"eval_loss": 9.0}, [], "Doubtful"),
        ({"eval_loss": None}, [], "Doubtful"),
        ({"loss": 1.9}, [checkpoint(20, "damaged", None)], "Doubtful"),
    ],
)
def test_soundness(tmp_path, row, checkpoints, headline):
    log(our_run(tmp_path), 21, **row)
    assert is_it_sound(read_run(tmp_path, checkpoints)).headline == headline


def test_a_rising_loss_is_doubtful_and_an_fp16_overflow_is_not(tmp_path):
    history = [
        {"step": step, "loss": 2 - step / 100, "grad_norm": math.inf if step < 3 else 1.0} for step in range(1, 41)
    ]
    state_file(tmp_path, history, 40)
    assert is_it_sound(read_run(tmp_path, [])).tone == "good"
    state_file(tmp_path, [{**row, "loss": row["step"]} for row in history], 40)
    assert "Loss rose" in is_it_sound(read_run(tmp_path, [])).detail


def test_a_real_stock_run_that_hid_its_nan_is_unsound(tmp_path):
    from tests import tiny

    trainer = tiny.stock(tmp_path, save_steps=2)
    trainer.model.lm_head.weight.register_hook(lambda grad: grad * math.nan if trainer.state.global_step == 2 else grad)
    trainer.train()
    assert not tiny.weights(trainer).isfinite().all()
    run = read_run(tmp_path, [checkpoint(step, "plausible", None) for step in (2, 4, 6)])
    assert run.curves["loss"].values[-1] == 0
    assert (did_it_finish(run).headline, is_it_sound(run).headline) == ("Yes", "No")
    assert what_next(run).headline == "Go back to checkpoint-2"
    assert run.versions["transformers"] == tiny.transformers.__version__


def test_stock_is_read_from_its_furthest_readable_state(tmp_path):
    history = [{"step": step, "loss": 1 / step} for step in range(1, 11)]
    state_file(tmp_path / "checkpoint-9", history[:9], 9)
    state_file(tmp_path / "checkpoint-10", history, 10)
    (tmp_path / "checkpoint-11").mkdir()
    (tmp_path / "checkpoint-11/trainer_state.json").write_text('{"global_st')
    run = read_run(tmp_path, [checkpoint(10, "plausible")])
    assert "step 10 of 20" in did_it_finish(run).detail and "checkpoint-11" in run.notes[0]
    assert what_next(run).command == "trainer.train(resume_from_checkpoint=True)"
    state_file(tmp_path, [*history, {"step": 12, "train_runtime": 3.0}], 12)
    assert did_it_finish(read_run(tmp_path, [])).headline == "Yes, early"


@pytest.mark.parametrize("rate", ["lr", "learning_rate"])
def test_llama_factory_with_its_nulls_repeated_steps_and_early_end(tmp_path, rate):
    for step, loss in [(1, 3.0), (2, 9.0), (3, 9.0), (2, 2.0)]:
        log(tmp_path, step, loss=loss, eval_loss=None, **{rate: 0.1})
    log(tmp_path, 2, loss=None, eval_loss=2.5, **{rate: None})
    run = read_run(tmp_path, [])
    values = {key: curve.values.tolist() for key, curve in run.curves.items()}
    assert values == {"loss": [3.0, 2.0], "eval_loss": [2.5], "learning_rate": [0.1, 0.1]}
    state_file(tmp_path, [{"step": 20, "loss": 1.0, "grad_norm": 0.5}], 20)
    run = read_run(tmp_path, [])
    assert run.curves["loss"].steps.tolist() == [1, 2, 20] and run.curves["grad_norm"] and run.state == "finished"


def test_each_named_evaluation_set_has_a_curve_and_its_name_is_not_mathtext(tmp_path):
    log(tmp_path, 5, eval_chat_loss=2.0, eval_chat_runtime=9.0)
    log(tmp_path, 5, **{f"eval_{MARKUP}_loss": 3.0})
    assert set(read_run(tmp_path, []).evaluations()) == {"eval_chat_loss", f"eval_{MARKUP}_loss"}
    assert write_loss_plots(tmp_path) == [tmp_path / "training_eval_loss.png"]


def test_thinning_keeps_the_spike_the_dip_and_the_nan(tmp_path):
    losses = np.random.default_rng(0).uniform(1, 2, 30_000)
    losses[[12_345, 17_001, 20_011]] = 80, 0.01, math.nan
    rows = [json.dumps({"current_steps": step, "loss": loss}) for step, loss in enumerate(losses)]
    (tmp_path / LOG_FILE).write_text("\n".join(rows))  # More than one block of the reader's.
    run = read_run(tmp_path, [])
    np.testing.assert_allclose(run.curves["loss"].values, losses, rtol=1e-14)
    lines = drawn(run, "loss")
    points = lines["loss"].get_xydata().tolist()
    assert len(points) < 1300 and [12_345, 80] in points and [17_001, 0.01] in points
    assert list(lines["NaN or infinite"].get_xdata()) == [20_011]


def test_thousands_of_events_neither_bloat_the_page_nor_hide_the_rare_one(tmp_path):
    our_run(tmp_path)
    for step in range(6000):
        event(tmp_path, "rollback" if step == 3000 else "step_skipped", step, message=f"At {step}. " + "x" * 1000)
    report = write_report(tmp_path, [checkpoint(step) for step in range(3000)])
    page = report.read_text()
    assert report.stat().st_size < 400_000
    assert "At 3000." in page and "5,979 more" in section(page, "events") and "5,999" in section(page, "costs")


def test_damaged_files_still_give_a_page(tmp_path):
    our_run(tmp_path)
    (tmp_path / STATUS_FILE).write_text("{")
    for step, odd in enumerate(["text", [1], {"a": 1}, 10**400, 1e308, -1e308, True, None], start=21):
        log(tmp_path, step, loss=odd, grad_norm=odd)
        log(tmp_path, odd, eval_loss=1.0)
        event(tmp_path, "spike", odd, seconds=odd, time=odd, message=odd, level=odd)
        event(tmp_path, odd)
        event(tmp_path, "preflight", summary={"rows_read": odd, "example": [odd, [odd, odd]]})
    with (tmp_path / LOG_FILE).open("ab") as file:
        file.write(b"\n\xff\x00\n[1]\n")
    event(tmp_path, "failed", error={"type": "OSError", "message": "bad name \udcff"}, format_version=2)
    page = write_report(tmp_path, []).read_text()
    assert "status.json can&#39;t be read" in page and "newer format" in page and "bad name" in section(page, "error")
    assert len(write_loss_plots(tmp_path)) == 2


def test_a_run_that_failed_before_its_first_row(tmp_path):
    our_run(tmp_path, steps=0, state="failed", error={"type": "PreflightError", "message": "No labels."})
    page = write_report(tmp_path, []).read_text()
    assert "Not known" in page and "No labels." in page and write_loss_plots(tmp_path) == []


def test_a_wrong_folder_or_target_is_refused_and_nothing_is_left_behind(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ConfigError, match="output_dir"):
            write_report(folder, [])
    our_run(tmp_path / "run")
    with pytest.raises(RobustTrainerError, match="can't be written"):
        write_report(tmp_path / "run", [], tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]
    assert write_report(tmp_path / "run", [], tmp_path / "new/page.html").is_file()


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_plotting_leaves_global_state_alone_and_imports_no_torch(tmp_path):
    script = """
import pathlib, pickle, random, sys, matplotlib, numpy
def state(): return pickle.dumps((random.getstate(), numpy.random.get_state())), repr(dict.items(matplotlib.rcParams))
before = state()
from robust_trainer.record.report import write_loss_plots, write_report
write_report(pathlib.Path(sys.argv[1]), [])
print(*(path.name for path in write_loss_plots(pathlib.Path(sys.argv[1]))))
assert state() == before and not {"torch", "transformers", "matplotlib.pyplot"} & set(sys.modules)
"""
    names = python(script, our_run(tmp_path)).stdout.split()
    assert names == ["training_loss.png", "training_eval_loss.png"]
    assert all(Image.open(tmp_path / name).format == "PNG" for name in names)


def test_without_matplotlib_the_page_and_the_log_say_how_to_get_curves(tmp_path):
    script = """
import pathlib, sys, pytest
sys.modules["matplotlib"] = None
from robust_trainer.record import report
report.write_report(pathlib.Path(sys.argv[1]), [])
with pytest.raises(report.ConfigError, match="plot extra"):
    report.require_plotting()
"""
    assert "pip install matplotlib" in python(script, our_run(tmp_path)).stderr
    page = (tmp_path / "report.html").read_text()
    assert "pip install matplotlib" in page and "Did the run finish?" in page and "<img" not in page


def in_a_browser(page, tmp_path, size):
    """The document that Chromium makes of a page, and the pixels of its window."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        (pytest.fail if os.environ.get("ROBUST_TRAINER_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [browser, *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium won't start as root without it.
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'seen.png'}", "--dump-dom"]
    done = subprocess.run(
        [*command, f"--window-size={size}", page.as_uri()], capture_output=True, check=True, timeout=120
    )
    return done.stdout.decode(), np.asarray(Image.open(tmp_path / "seen.png").convert("RGB"), int)


# The page allows no script, so a copy is measured in a frame, which can be narrower than Chromium's window.
ON_A_PHONE = """<iframe width=360 srcdoc="{}" onload="
const page = this.contentDocument, box = element => element.getBoundingClientRect();
const parts = [page.documentElement, ...page.querySelectorAll('#samples, #sources, #worst, #changed')];
const [before, after] = [...page.querySelectorAll('.said')].map(box);
const overflows = parts.filter(part => part.scrollWidth > part.clientWidth).length;
document.title = `${{parts.length}} parts, ${{overflows}} too wide, stacked ${{after.top >= before.bottom}}`
"></iframe>"""


def test_a_real_browser_draws_the_curves_keeps_text_as_text_and_fits_a_phone(tmp_path):
    error = {"type": "ValueError", "message": MARKUP, "traceback": MARKUP}
    folder = our_run(tmp_path / "<b id=leak>", state="failed", error=error, command=["python", MARKUP])
    event(folder, "spike", 5, message=MARKUP)
    event(folder, "preflight", summary={"example": [[MARKUP, True]]})
    event(folder, "setting_changed", setting="run_name", was=MARKUP)
    event(folder, "description", model={"name": MARKUP}, data={"rows": 3, "name": MARKUP}, settings={"optim": MARKUP})
    for step, answer in ((0, MARKUP), (20, "w" * 500)):
        event(folder, "samples", step, texts=[{"prompt": MARKUP, "answer": answer, "tokens": 9, "stopped": False}])
    event(folder, "worst_rows", numbers=[7], losses=[9.5], steps=[3], sources=["web"], texts=[MARKUP])
    log(folder, 20, **{"loss/web": 2.5, "eval_loss/web": 1.5})
    report = write_report(folder, [checkpoint(8, "damaged", None, [MARKUP])], tmp_path / "report.html")
    document, pixels = in_a_browser(report, tmp_path, "1200,1800")
    assert 'id="leak"' not in document and document.count(html.escape(MARKUP, quote=False)) == 13
    assert all(words in document for words in ("Row 7", "did not stop in 9 tokens", "Before training", "After step 20"))
    curve_blue = np.abs(pixels - (0x25, 0x63, 0xEB)).sum(axis=2) < 30
    assert curve_blue.any(axis=0).sum() > 600  # Across both columns of charts.
    (tmp_path / "phone.html").write_text(ON_A_PHONE.format(html.escape(report.read_text())), encoding="utf-8")
    assert "<title>5 parts, 0 too wide, stacked true" in in_a_browser(tmp_path / "phone.html", tmp_path, "600,800")[0]
