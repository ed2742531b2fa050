"""What a release promises: its names keep working, and its files keep opening."""

import ast
import configparser
import dataclasses
import inspect
import json
import pickle
import pkgutil
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file

import robust_trainer
from robust_trainer import CheckpointError, RobustSFTConfig, RobustSFTTrainer
from robust_trainer.cli import main
from robust_trainer.guards import NAMES as GUARDS
from tests import faults, tiny

pytestmark = pytest.mark.versioned

FIXTURE = Path(__file__).parent / "fixtures/format1"
PACKAGE = Path(robust_trainer.__file__).parent
ERRORS = ["CheckpointError", "ConfigError", "DataError", "DivergedError", "MemoryExhaustedError", "PreflightError"]


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def test_exported_names():
    tools = ["DataCollatorForCompletionOnlyLM", "RobustSFTConfig", "RobustSFTTrainer", "load_sft_dataset"]
    mixins = ["RobustConfigMixin", "RobustTrainerMixin"]
    assert sorted(robust_trainer.__all__) == sorted([*tools, *mixins, *ERRORS, "RobustTrainerError"])
    assert all(issubclass(getattr(robust_trainer, name), robust_trainer.RobustTrainerError) for name in ERRORS)


def test_signatures():
    assert spelled(robust_trainer.load_sft_dataset) == "(path, *, output_dir=None, encoding=None)"
    assert spelled(robust_trainer.DataCollatorForCompletionOnlyLM) == (
        "(response_template, instruction_template=None, *args, mlm=False, ignore_index=-100, "
        "padding_free=False, **kwargs)"
    )
    methods = {
        "train": "resume_from_checkpoint=None, trial=None, ignore_keys_for_eval=None, **kwargs",
        "compute_loss": "model, inputs, return_outputs=False, num_items_in_batch=None",
        "training_step": "model, inputs, num_items_in_batch=None",
        "get_batch_samples": "epoch_iterator, num_batches, device=None",
        "create_optimizer": "model=None",
        "register_state": "name, obj",
        "add_preflight_check": "check",
        "log": "logs, start_time=None",
        "_save_checkpoint": "model, trial, metrics=None",
        "_maybe_log_save_evaluate": (
            "tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time=None, learning_rate=None"
        ),
    }
    assert {name: spelled(getattr(RobustSFTTrainer, name))[7:-1] for name in methods} == methods
    assert (RobustSFTTrainer.loss_is_scaled_for_ga, RobustSFTTrainer.loss_is_token_mean) == (None, False)


def test_config_fields_and_guard_names():
    defaults = {field.name: field.default for field in dataclasses.fields(RobustSFTConfig)}
    unset = dict.fromkeys(["run_metadata", "save_every_minutes", "hang_timeout", "disabled_guards", "accept_findings"])
    off = dict.fromkeys(["skip_spikes", "background_save", "trim_padding", "plot_loss", "fast_steps"], False)
    assert {**unset, **off, "max_bad_steps": 10, "max_rollbacks": 0}.items() <= defaults.items()
    promised = "checkpoints log_file loss_scaling memory optimizer_state preflight replay signals spikes stalls steps"
    assert {*promised.split(), "trackers", "values"} <= set(GUARDS)


TRAINING_FLAGS = """config model_name_or_path model_revision dtype torch_dtype attn_implementation use_peft lora_r
lora_alpha lora_dropout lora_target_modules lora_target_parameters lora_modules_to_save lora_task_type use_rslora
use_dora load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage dataset_name
dataset_encoding dataset_config dataset_train_split dataset_test_split dataset_streaming eval_file eval_fraction
test_split_size resume_from_checkpoint overwrite_output_dir max_length max_seq_length hang_timeout accept_findings"""


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", TRAINING_FLAGS),
        ("check", TRAINING_FLAGS),
        ("status", "json"),
        ("verify", "json"),
        ("report", "output"),
        ("export", "to no-merge base dtype trust-remote-code"),
    ],
    ids=["sft", "check", "status", "verify", "report", "export"],
)
def test_commands_and_flags(capsys, command, flags):
    with pytest.raises(SystemExit) as raised:
        main([command, "--help"])
    shown = capsys.readouterr().out.replace(",", " ").split()
    assert not raised.value.code
    assert not {f"--{flag}" for flag in flags.split()} - set(shown)


def fixture_run(folder, **options):
    """The run that wrote the fixture, on transformers 4.46. It was stopped in step 5, and its step 2 was NaN."""
    rows = tiny.rows(16).map(lambda row: tiny.tokenizer()(row["text"]), remove_columns=["text"])
    model = tiny.model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    return tiny.ours(folder, model=model, train_dataset=rows, save_steps=100, **options)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def test_a_stored_run_of_format_1_opens(stored, capsys):
    assert main(["verify", str(stored)]) == main(["report", str(stored)]) == 0
    assert "is skipped" in (stored / "report.html").read_text()
    capsys.readouterr()
    assert main(["status", str(stored), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["interventions"]) == ("interrupted", 5, {"step_skipped": 1})


@pytest.mark.parametrize("as_stock_wrote_it", [False, True])
def test_a_checkpoint_from_transformers_4_46_resumes(stored, as_stock_wrote_it):
    for path in stored.glob("checkpoint-5/robust_*") if as_stock_wrote_it else ():
        path.unlink()
    saved = load_file(stored / "checkpoint-5/model.safetensors")["lm_head.weight"]
    loaded = []
    note = faults.At("on_step_begin", 5, lambda model, **_: loaded.append(torch.equal(model.lm_head.weight, saved)))
    trainer = fixture_run(stored, callbacks=[note])
    if tiny.TRANSFORMERS < (4, 46):
        with pytest.raises(CheckpointError, match="newer transformers"):
            trainer.train(resume_from_checkpoint=True)
        return
    trainer.train(resume_from_checkpoint=True)
    assert loaded == [True]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    assert [row["current_steps"] for row in faults.log_rows(stored)] == [1, 2, 3, 4, 5, 6, 6]
    assert faults.log_rows(stored)[5]["epoch"] == 0.75


def nodes_of_the_package():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(PACKAGE), node


def test_every_package_that_we_import_is_declared():
    setup = configparser.ConfigParser()
    setup.read(PACKAGE.parent / "setup.cfg")
    listed = setup["options"]["install_requires"] + setup["options.extras_require"]["plot"]
    declared = {Requirement(line).name.replace("-", "_").removeprefix("py") for line in listed.split()}
    imported = set()
    for _, node in nodes_of_the_package():
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            imported |= {(getattr(node, "module", None) or one.name).partition(".")[0] for one in node.names}
    declared.remove("requests")  # It is listed for the bounds that it puts on chardet.
    # DeepSpeed and Aim are imported only when the user's trainer already uses them.
    assert {name.removeprefix("py") for name in imported - sys.stdlib_module_names - {"deepspeed", "aim"}} == declared


def test_only_the_engines_ask_the_trainer_for_its_engine():
    """import-linter holds the layers, but sees no attributes."""
    telling = {"is_deepspeed_enabled", "is_fsdp_enabled", "deepspeed_plugin", "fsdp_plugin", "no_sync"}
    asking = {path.parts[0] for path, node in nodes_of_the_package() if getattr(node, "attr", None) in telling}
    assert asking == {"engines"}


def test_a_stored_config_opens_and_its_run_resumes(tmp_path):
    """Written on transformers 4.46 with a ``RobustSFTConfig``. Its step 2 was NaN, and SIGTERM came in step 4."""
    folder = shutil.copytree(FIXTURE.with_name("format1_config"), tmp_path / "run")
    assert main(["verify", str(folder)]) == 0
    if tiny.TRANSFORMERS < (4, 46):
        return
    if tiny.TRANSFORMERS < (5, 0):  # transformers 5 has dropped classes that its own older pickles name.
        config = torch.load(folder / "checkpoint-4/training_args.bin", weights_only=False)
        assert type(config) is RobustSFTConfig
        assert (config.max_bad_steps, config.run_metadata, config.max_length) == (7, {"team": "search"}, 48)
    trainer = tiny.trained(fixture_run(folder, gradient_accumulation_steps=3), resume_from_checkpoint=True)
    assert faults.events(folder, "resumed")[0]["checkpoint"] == "checkpoint-4"
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {trainer.state.global_step - 1}
    assert trainer.state.global_step > 4


def test_a_stored_config_of_transformers_5_opens():
    if tiny.TRANSFORMERS != (5, 27):
        pytest.skip("it names classes of that stack")
    config = torch.load(FIXTURE.with_name("format1_data") / "training_args-5.27.bin", weights_only=False)
    assert (type(config), config.max_bad_steps, config.max_seq_length) == (RobustSFTConfig, 7, 48)


def test_stored_datasets_open():
    """Each was written under the datasets release in its name, as pickles don't travel between those."""
    folder, release = FIXTURE.with_name("format1_data"), datasets.__version__.rpartition(".")[0]
    rows = faults.json_lines(folder / "chats.jsonl")
    if not (folder / f"datasets-{release}.pickle").exists():
        pytest.skip("none was stored under this datasets")
    assert list(pickle.loads((folder / f"datasets-{release}.pickle").read_bytes())) == rows
    if (folder / f"saved-{release}").exists():  # Before 3.5, save_to_disk refuses such a dataset.
        assert list(datasets.load_from_disk(str(folder / f"saved-{release}"))) == rows


@pytest.mark.parametrize(
    "name",
    [
        *("compat.arguments:_blank_joined", "data.storage:ExactJson", "data.storage:_parse", "cli:main"),
        *(f"compat.formatting:{name}" for name in ("_tokens", "_as_column", "_on_each_row", "_chat_text", "_cut_row")),
        *("config:RobustSFTConfig", "collator:DataCollatorForCompletionOnlyLM", *(f"errors:{one}" for one in ERRORS)),
    ],
)
def test_what_a_users_pickle_can_name_stays_importable(name):
    assert callable(pkgutil.resolve_name(f"robust_trainer.{name}"))
