"""The released surface. Additions pass; a failure here means that users' code would break.

Add a name to these tables when it is released. The keys that need ranks, and the defaults of
`moe-ext train`, are in tests/distributed/test_commands.py.
"""

import importlib
import inspect
import json
from operator import attrgetter

import click
import pytest
import torch
from click.testing import CliRunner

import megatron_moe_ext as ext
from megatron_moe_ext import launcher
from megatron_moe_ext.cli import main
from tests.support import commands, data, ranks  # noqa: F401  (ranks lets Megatron be imported)

STATISTICS, ROLLOUTS = data.DATA / "statistics_v1", data.rollouts_file("glm4moe", "bf16")
READER = "*, model=None, prompt_token_ids=None, start=None, placement=None"
CLUSTER = "num_ranks, num_slots, num_nodes=None, num_groups=1"
MODEL = "num_experts=None, layers=None, num_model_layers=None"

SIGNATURES = {
    "apply_patches": "config=None, *, auto_attach=True",
    "remove_patches": "",
    "attach": "model, *, spare_experts_per_rank=None, replay=True",
    "cpu.enable": "",
    "Config": """*, spare_experts_per_rank=0, min_balancing_gain=0.02, statistics_path=None,
        statistics_steps=None, first_step=0, placement=None, min_agreement=0.5,
        ignored_causes=(), max_fallback_fraction=0.1, strict=False, dump_path=None""",
    "PlacementConfig": f"*, {CLUSTER}, interval=10, path=None, format='sglang'",
    "MoeHandle.replay": """self, routes, *, token_index=None, observe=False, lengths=None,
        prompt_lengths=None, names=None""",
    "MoeHandle.record": "self, lengths, *, token_index=None",
    "MoeHandle.live": "self, lengths, *, token_index=None",
    "MoeHandle.gather": "self, routes, *more",
    "MoeHandle.step": "self",
    "MoeHandle.detach": "self",
    "StepReport.metrics": "self",
    "Routes": "expert_ids, *, num_tokens=None",
    "Routes.from_vllm": "payload, *, num_tokens, start=0",
    "Routes.from_sglang": "payload, *, num_tokens, num_layers, topk, start=0",
    "Routes.holes": "self",
    "Routes.truncate": "self, num_tokens",
    "Routes.with_live": "self, mask",
    "Rollout": "token_ids, prompt_length, logprobs, routes, reward=None, name='rollout'",
    "Rollout.next_start": "self, prompt_token_ids",
    "stitch": "turns",
    "read_rollouts": f"path, {READER}",
    "parse_rollouts": f"reply, {READER}",
    "save_rollouts": "path, rollouts",
    "load_rollouts": "path, *, samples=None, layers=None",
    "mismatch_metrics": "trainer_logprobs, rollout_logprobs, mask=None",
    "diagnose": "rollouts, model, *, own, live=None",
    "diagnose_logprobs": "trainer_logprobs, rollout_logprobs, mask=None, *, agreement=None, "
    "own_logprobs=None, temperature=1.0, max_k3=0.005",
    "route_agreement": "a, b",
    "read_statistics": "path, *, steps=None, num_model_layers=None",
    "plan_placement": f"load, *, {CLUSTER}, previous=None",
    "Placement": f"slot_to_expert, *, num_ranks, {MODEL}",
    "Placement.default": """*, num_layers, num_experts, num_ranks, num_redundant=0,
        num_shared_experts=0""",
    "Placement.load": f"path, *, num_ranks=None, {MODEL}",
    "Placement.save": "self, path, format",
    "Placement.with_layers": "self, layers, num_model_layers=None",
    "Placement.imbalance": "self, load",
    "Placement.expert_map": "self, rank",
    "Placement.log2phy": "self, rank, *, tp_size=1",
    "PlacementManager": f"""*, layers, num_model_layers, num_experts, {CLUSTER}, interval=1,
        path=None, format='sglang'""",
    "PlacementManager.update": "self, counts",
    "PlacementManager.adopt": "self, placement, *, reset_counts=True",
    "PlacementManager.counts": "self, *, reset=False",
    "PlacementManager.tables": "self, layer=None",
    "Dumper": "folder=None, *, run_name=None, echo=False",
    "Dumper.start": "self",
    "Dumper.on_forward_pass_start": "self",
    "Dumper.dump": "self, name, value, **tags",
    "Dumper.dump_tokens": "self, name, value, *, tokens, step, layer",
    "dumper.dump": "name, value, **tags",
}
COMPAT = {
    "layouts:index_from_mask": "mask, *, cp_size=1, cp_rank=0, contiguous_cp=False",
    "swift:apply_router_replay_patch": "",
    "swift:is_moe_layer": "tf_config, layer_idx",
    "swift:get_moe_num_layers_to_build": "tf_config, vp_stage=None, pp_rank=None",
    "swift:get_local_layer_range": "tf_config, vp_rank=None, only_moe_layer=True",
    "swift:get_local_topk_idx_for_current_rank": """global_topk_idx, tf_config,
        packed_seq_params=None, cp_partition_mode='zigzag'""",
    "swift:get_router_replay_data": "tf_config, vp_rank=None",
    "swift:set_router_replay_data": "layers_topk_idx, tf_config, vp_rank=None",
    "swift:RouterReplayHelper.get_micro_batch_router_list": "tf_config, vp_rank=None",
    "swift:RouterReplayHelper.is_r2_record_action": "tf_config, vp_rank=None",
    "swift:RouterReplayHelper.is_replay_forward_action": "tf_config, vp_rank=None",
    "swift:RouterReplayHelper.is_replay_backward_action": "tf_config, vp_rank=None",
}
LAUNCHER = {
    "Policy": """model, *, parallel=None, dtype='fp32', lr=None, temperature=1.0,
        micro_batch_size=2, plugin=None, timeout=600""",
    "Policy.score": """self, rollouts, mode='r3', *, observe=False, temperatures=None, mask=None,
        progress=None""",
    "Policy.check": "self, scores, *, max_k3=0.005",
    "Policy.train": "self, old, advantages, *, clip=0.2",
    "Policy.export": "self, folder",
    "Policy.save": "self, folder",
    "Policy.resume": "self, folder",
    "Policy.close": "self",
    "Scores": "rollouts, mode, logprobs, own_routes, report",
    "advantages": "rollouts",
    "SGLang": "url, policy, *, timeout=300, weights_path=None",
    "VLLM": "url, policy, *, timeout=300, weights_path=None",
    "VLLM.generate": "self, prompts, reward=None, *, n=1, max_tokens=256, seed=0",
    "VLLM.update_weights": "self",
}

# Each command's shortest call, and its options as `describe` writes them.
COMMANDS = {
    "demo": "--json",
    "run -- python train.py --config x": "--config=",
    "replay --model DIR --rollouts A B": """--model= --rollouts= --tp= --pp= --vpp= --cp= --ep=
        --etp= --ranks= --packed --dtype=fp32 --dtype:bf16 --micro-batch-size=2 --spare-experts=0
        --dump= --timeout=600 --json""",
    "train CONFIG": "--json",
    "check A": "--model= --request= --start= --json",
    "check A B": "",
    "stats PATH": "--ranks= --steps= --report= --logical-count= --model-layers= --json",
    "plan PATH --ranks 2": """--ranks= --slots= --nodes= --groups=1 --previous= --steps= --layers=
        --model-layers= --output= -o= --format=sglang --format:trtllm --format:ascend
        --format:fastdeploy --json""",
    "compare A B": "--tolerance= --json",
}


def assert_compatible(function, released):
    """Every call that fits the parameter list `released` must mean the same to `function`."""
    old = inspect.signature(eval(f"(lambda {released}: None)")).parameters
    new = inspect.signature(function).parameters
    for place, (name, was) in enumerate(old.items()):
        assert name in new
        assert new[name].kind in (was.kind, was.POSITIONAL_OR_KEYWORD)
        assert was.kind in (was.KEYWORD_ONLY, was.VAR_KEYWORD) or list(new).index(name) == place
        assert was.default is was.empty or new[name].default == was.default
    for added in (new[name] for name in new.keys() - old.keys()):
        variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert variadic or added.default is not added.empty, f"{added} is new and required"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert name.partition(".")[0] in ext.__all__
    assert_compatible(attrgetter(name)(ext), SIGNATURES[name])


@pytest.mark.parametrize("path", COMPAT)
def test_compat_signature(path):
    module, name = path.split(":")
    module = importlib.import_module(f"megatron_moe_ext.compat.{module}")
    assert name.partition(".")[0] in module.__all__
    assert_compatible(attrgetter(name)(module), COMPAT[path])


@pytest.mark.parametrize("name", LAUNCHER)
def test_launcher_signature(name):
    assert name.partition(".")[0] in launcher.__all__
    assert_compatible(attrgetter(name)(launcher), LAUNCHER[name])


def test_attributes_and_returned_types():
    rollout, statistics = next(ext.read_rollouts(ROLLOUTS)), ext.read_statistics(STATISTICS)
    manager = ext.PlacementManager(
        layers=[0], num_model_layers=1, num_experts=2, num_ranks=1, num_slots=2
    )
    for owner, names in [
        (ext.MoeHandle, "step_number placement_manager"),
        (ext.StepReport, "expert_counts"),
        (rollout, "token_ids prompt_length logprobs routes reward name"),
        (rollout.routes, "expert_ids num_tokens"),
        (statistics, "counts steps layers num_model_layers ep_size row_layers"),
        (manager.placement, "slot_to_expert num_ranks num_experts layers num_model_layers"),
    ]:
        assert_keys(dir(owner), names)
    assert ext.MoeHandle.step_number.fset is not None
    assert_compatible(statistics.save_logical_count, "path")
    assert manager.tables()._fields == (  # users unpack it, so it cannot grow
        "ep_rank_to_expert_id_list",
        "expert_id_to_ep_rank_array",
        "expert_in_rank_num_list",
    )


def test_exceptions():
    assert {"MoeExtError", "MoeExtWarning"} <= set(ext.__all__)
    assert issubclass(ext.MoeExtError, ValueError) and issubclass(ext.MoeExtWarning, UserWarning)


def test_every_export_resolves():
    assert all(hasattr(ext, name) for name in ext.__all__)


def test_what_launch_scripts_name():
    """In a process of its own, because importing an integration hooks its trainer's import."""
    modules = "verl, swift, slime, miles, nemo_rl, megatron_lm"
    script = f"from megatron_moe_ext.integrations import {modules}; slime.init(0); miles.init(0)"
    commands.python("-c", f"{script}; nemo_rl.worker_extension")
    assert (data.ROOT / "megatron_moe_ext/integrations/startup/sitecustomize.py").is_file()


@pytest.mark.parametrize("name", ["sglang", "trtllm", "ascend", "fastdeploy"])
def test_placement_format(name):
    assert ext.PlacementConfig(num_ranks=1, num_slots=2, format=name).format == name


@pytest.mark.parametrize("variable", ["MOE_EXT_CONFIG", "EXPERT_STATISTIC_ITER_RANGE"])
def test_plugin_variable_is_read(variable, monkeypatch):
    """EXPERT_STATISTIC_PATH needs a model: see tests/distributed/test_statistics.py."""
    monkeypatch.setenv(variable, "nonsense")
    try:
        with pytest.raises(ext.MoeExtError, match="nonsense"):
            ext.apply_patches()
    finally:
        ext.remove_patches()


def test_dump_variables_are_read(tmp_path):
    script = "import megatron_moe_ext as ext; ext.dumper.dump('probe', 1)"
    variables = dict(MOE_EXT_DUMP_DIR=tmp_path, MOE_EXT_DUMP_RUN="run", MOE_EXT_DUMP_ECHO=1)
    _, err = commands.python("-c", script, **variables)
    assert "probe" in err and list((tmp_path / "run").glob("*probe*"))


def describe(option):
    """`--flag` if it is off by default, or `--option=default` and each `--option:choice`."""
    default = option.to_info_dict()["default"]
    for name in option.opts:
        yield name if option.is_flag and not default else f"{name}={default}".removesuffix("None")
        yield from (f"{name}:{choice}" for choice in getattr(option.type, "choices", ()))


@pytest.mark.parametrize("call", COMMANDS)
def test_command_line(call):
    name, *arguments = call.split()
    assert name in main.list_commands(click.Context(main))
    command = main.get_command(click.Context(main), name)
    command.make_context(name, arguments)  # parses without running
    options = [param for param in command.params if isinstance(param, click.Option)]
    assert not set(COMMANDS[call].split()) - {word for each in options for word in describe(each)}


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


def assert_keys(found, released):
    assert not set(released.split()) - set(found)


def test_version_flag():
    assert "version" in run("--version").stdout


def test_check_json_and_exit_codes(tmp_path):
    assert run_json("check", ROLLOUTS)["ok"]
    config = json.loads((data.MODELS["glm4moe"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_routed_experts": 8}))
    assert not run_json("check", ROLLOUTS, "--model", tmp_path, code=1)["ok"]
    sound, absent = run_json("check", ROLLOUTS, tmp_path / "absent", code=2)["files"]
    assert_keys(sound, "file format rollouts tokens layer_rows layer_convention topk max_id")
    assert_keys(sound, "missing repeated out_of_range faults")
    assert_keys(absent, "file error")


def test_stats_json():
    result = run_json("stats", STATISTICS)
    assert_keys(result, "num_experts num_ranks steps imbalance imbalance_by_step layers")
    assert_keys(result["layers"][0], "layer assignments imbalance worst_imbalance idle_experts")
    assert_keys(result["layers"][0], "hottest_expert hottest_over_mean")


def test_the_run_log():
    assert ext.Config(run_log_path="log").run_log_path.name == "log"
    statistics = ext.read_statistics(data.DATA / "run_log_v1")
    assert_keys(dir(statistics), "metrics layer_agreement layer_missing")
    replay = run_json("stats", data.DATA / "run_log_v1")["replay"]
    assert_keys(replay, "verdict text replayed_steps alarm_steps agreement missing")
    assert_keys(replay, "agreement_by_layer missing_by_layer")


def test_plan_json():
    result = run_json("plan", STATISTICS, "--ranks", 2)
    assert_keys(result, "layers num_experts num_ranks num_slots slots_moved moved_fraction")
    assert_keys(result, "imbalance_before imbalance_after")


def test_compare_json_and_exit_codes(tmp_path):
    for side, value in ("a", 1.0), ("b", 2.0):
        ext.Dumper(tmp_path / side).dump("x", torch.tensor([value]))
    run("compare", tmp_path / "a", tmp_path / "a")
    result = run_json("compare", tmp_path / "a", tmp_path / "b", code=1)
    assert_keys(result, "equal compared tolerance first differences")
    for difference in result["first"], result["differences"][0]:
        assert_keys(difference, "step layer name tags kind detail max_error rows tokens")


@pytest.mark.parametrize(
    "call",
    ["replay --model A --rollouts A", "train A", "stats A", "plan A --ranks 2", "compare A A"],
)
def test_bad_input_exits_2(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(*call.split(), code=2).stdout == ""
