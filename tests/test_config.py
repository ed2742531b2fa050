import copy
import dataclasses
import json
import os
import pickle
from unittest import mock

import pytest
import torch
import transformers
import trl

from robust_trainer import ConfigError, RobustSFTConfig
from robust_trainer.compat import arguments
from tests import tiny

pytestmark = pytest.mark.contract

SPELLINGS = [
    ("evaluation_strategy", "epoch", "eval_strategy", "epoch"),
    ("max_seq_length", 77, "max_length", 77),
    ("no_cuda", True, "use_cpu", True),
    ("gradient_checkpointing", True, "activation_checkpointing", True),
    ("gradient_checkpointing", False, "activation_checkpointing", False),
    (
        "gradient_checkpointing_kwargs",
        {"use_reentrant": True},
        "activation_checkpointing_kwargs",
        {"use_reentrant": True},
    ),
    ("group_by_length", True, "train_sampling_strategy", "group_by_length"),
]


@pytest.fixture(autouse=True)
def environment():
    """transformers 4 leaves a config's precision in the environment, where every later config finds it."""
    with mock.patch.dict(os.environ):
        yield


def config(kind=RobustSFTConfig, **options):
    return kind(output_dir="unused", **{"report_to": [], **options})


@pytest.mark.filterwarnings("error", "ignore:The default `loss_type` will change")  # trl 1.6 always says that.
@pytest.mark.parametrize(("old", "old_value", "new", "new_value"), SPELLINGS)
def test_either_spelling_sets_both(old, old_value, new, new_value):
    for given in ({old: old_value}, {new: new_value}, {old: old_value, new: new_value}):
        assigned = config()
        for name, value in given.items():
            setattr(assigned, name, value)
        for built in (config(**given), assigned, dataclasses.replace(config(), **given)):
            assert (getattr(built, old), getattr(built, new)) == (old_value, new_value)


@pytest.mark.parametrize("first", ["max_length", "max_seq_length"])
@pytest.mark.parametrize("second", ["max_length", "max_seq_length"])
@pytest.mark.parametrize("length", [32, 1024])
def test_replacing_one_spelling_replaces_both(first, second, length):
    built = dataclasses.replace(config(**{first: 64}), **{second: length})
    assert (built.max_length, built.max_seq_length) == (length, length)


def test_spellings_that_differ_are_refused():
    with pytest.raises(ConfigError, match="one setting"):
        config(max_length=32, max_seq_length=64)


def test_a_subclass_may_give_either_spelling_a_default():
    @dataclasses.dataclass
    class Team(RobustSFTConfig):
        max_seq_length: int = 512
        squad: str = "search"

    assert (config(Team).max_length, config(Team, max_length=64, squad="ads").max_seq_length) == (512, 64)


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"warmup_ratio": 0.25}, 10),
        ({"warmup_steps": 0.25}, 10),
        ({"warmup_ratio": 1.0}, 40),
        ({"warmup_steps": 3.0}, 3),
        ({"warmup_steps": 3, "warmup_ratio": 0.5}, 3),
    ],
)
def test_warmup_means_the_same_everywhere(given, steps):
    assert config(**given).get_warmup_steps(40) == steps
    assert dataclasses.replace(config(**given), seed=1).get_warmup_steps(40) == steps


def test_retired_fields_reach_their_successors():
    built = config(adafactor=True, dispatch_batches=False, torchdynamo=None)
    assert (built.optim, built.to_dict()["accelerator_config"]["dispatch_batches"]) == ("adafactor", False)


@pytest.mark.parametrize(
    ("name", "neutral", "value", "version"),
    [
        ("padding_free", False, True, "trl 0.16"),
        ("train_sampling_strategy", "random", "sequential", "transformers 5.27"),
        ("save_safetensors", True, False, "transformers 4.57"),
        ("past_index", -1, 2, "transformers 4.57"),
    ],
)
def test_what_the_stack_lacks_is_refused_unless_neutral(name, neutral, value, version):
    config(**{name: neutral})
    if name in tiny.STOCK_FIELDS:
        assert getattr(config(**{name: value}), name) == value
    else:
        with pytest.raises(ConfigError, match=f"{name}.*{version} has it"):
            config(**{name: value})


def test_a_typo_gets_the_nearest_name():
    with pytest.raises(ConfigError, match="Did you mean 'learning_rate'"):
        config(learning_rte=1)


def test_our_options_are_validated_when_built():
    with pytest.raises(ConfigError, match="max_bad_steps"):
        config(max_bad_steps=0)


def test_every_other_field_is_as_in_stock():
    ours, stock = config(bf16=False), config(tiny.STOCK_CONFIG, bf16=False)
    mirrored = {pair.other for pair in arguments.PAIRS} | {"logging_dir"}  # the latter holds the time
    assert [name for name in tiny.STOCK_FIELDS - mirrored if getattr(ours, name) != getattr(stock, name)] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without bf16 hardware")
def test_the_default_precision_is_one_the_hardware_has(caplog):
    arguments.say_once.cache_clear()
    assert not config().bf16 and not config(use_cpu=True).bf16
    assert config(use_cpu=True, bf16=True).bf16
    stock_wants_bf16 = tiny.STOCK_CONFIG.bf16 is None
    assert caplog.text.count("fp32") == stock_wants_bf16
    if stock_wants_bf16:
        with pytest.raises(ValueError, match="bf16"):
            config(tiny.STOCK_CONFIG)


@pytest.mark.parametrize("length", [48, None])
def test_copies_keep_every_setting(length):
    built = config(max_length=length, evaluation_strategy="epoch", warmup_ratio=0.1, run_metadata={"team": "a"})
    from_json = RobustSFTConfig(**json.loads(built.to_json_string()))
    for twin in (pickle.loads(pickle.dumps(built)), copy.deepcopy(built), dataclasses.replace(built), from_json):
        assert twin.to_dict() == built.to_dict()
        assert (twin.max_length, twin.eval_strategy, twin.hub_token, twin.eos_token) == (length, "epoch", None, None)


def test_to_dict_keeps_secrets_and_is_json():
    built = config(hub_token="secret", run_metadata={"dtype": torch.float16})
    assert "secret" not in built.to_json_string()
    assert RobustSFTConfig(**built.to_dict()).hub_token is None


def test_flags_parse():
    flags = "--output_dir x --max_seq_length 9 --warmup_steps 0.5 --evaluation_strategy epoch --skip_spikes"
    more = ["--disabled_guards", "memory", "stalls", "--dataset_kwargs", '{"a": 1}', "--report_to", "none"]
    (built,) = transformers.HfArgumentParser(RobustSFTConfig).parse_args_into_dataclasses(flags.split() + more)
    assert (built.max_length, built.get_warmup_steps(10), built.eval_strategy) == (9, 5, "epoch")
    assert (built.skip_spikes, built.disabled_guards, built.dataset_kwargs) == (True, ["memory", "stalls"], {"a": 1})


def test_yaml_parses(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("output_dir: x\nmax_length: 9\neval_strategy: no\nreport_to: none\nrun_metadata: {team: a}\n")
    found = list(transformers.HfArgumentParser(RobustSFTConfig).parse_yaml_file(str(path)))
    if tiny.TRL >= (0, 16):
        found += trl.TrlParser(RobustSFTConfig).parse_args_and_config(["--config", str(path)])
    for built in found:
        assert (built.max_seq_length, built.eval_strategy, built.run_metadata) == (9, "no", {"team": "a"})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("subclassed", [False, True])
def test_a_script_keeps_its_own_flags(order, subclassed):
    names = {"trust_remote_code", "max_seq_length", "packing", "dataset_text_field", "loss_type", "hang_timeout"}
    names -= tiny.STOCK_FIELDS
    fields = [(name, str, "unset") for name in names] + [("cuda", bool, True)] * ("no_cuda" not in tiny.STOCK_FIELDS)
    script = dataclasses.make_dataclass("Script", fields)
    ours = dataclasses.make_dataclass("Team", [], bases=(RobustSFTConfig,)) if subclassed else RobustSFTConfig
    parser = transformers.HfArgumentParser([script, ours][::order])
    given = {"output_dir": "x", "report_to": "none", "max_bad_steps": 3, "evaluation_strategy": "epoch"}
    given |= dict.fromkeys(names, "theirs")
    flags = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    for parsed in (parser.parse_args_into_dataclasses(flags), parser.parse_dict(given)):
        theirs, built = parsed[::order]
        assert {getattr(theirs, name) for name in names} == {"theirs"}
        assert (built.max_bad_steps, built.eval_strategy, built.hang_timeout) == (3, "epoch", None)
    (alone,) = transformers.HfArgumentParser(ours).parse_args_into_dataclasses(flags[:4] + ["--hang_timeout", "9"])
    assert dataclasses.replace(alone, seed=1).hang_timeout == 9


@pytest.mark.skipif(not hasattr(trl, "ScriptArguments"), reason="this trl has no ScriptArguments")
@pytest.mark.parametrize("order", [1, -1])
def test_it_parses_beside_the_dataclasses_of_trl(order):
    parser = trl.TrlParser((trl.ScriptArguments, RobustSFTConfig, trl.ModelConfig)[::order])
    flags = "--dataset_name d --output_dir x --report_to none --trust_remote_code --max_seq_length 9 --skip_spikes"
    _, built, model = parser.parse_args_into_dataclasses(flags.split())[::order]
    assert (built.max_length, built.skip_spikes) == (9, True)
    assert (built if "trust_remote_code" in tiny.STOCK_FIELDS else model).trust_remote_code
