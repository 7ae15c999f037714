"""Each model family that the launcher loads, against transformers, and its export."""

import resource
import shutil
import signal

from tests.support import families, jobs, layouts, ranks

# isort: split
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors.torch import load_file, save_file

import megatron_moe_ext as ext
from megatron_moe_ext.launcher.batches import Dataset
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.export import export_weights
from megatron_moe_ext.launcher.model import build_model, build_optimizer
from megatron_moe_ext.launcher.passes import forward_backward, score
from megatron_moe_ext.launcher.settings import Job, TrainJob

LAYOUTS = {
    "tp2-pp2-ep2": {"tp": 2, "pp": 2, "ep": 2},
    "cp2-ep2-packed": {"cp": 2, "ep": 2, "packed": True},
    "tp2-etp2": {"tp": 2, "etp": 2, "recompute": "full"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("families")
    ranks.run(1, families.save_all, folder)
    return folder


def _job(folder, kind=Job, **settings):
    rollouts = [folder / "rollouts.json"]
    return kind(model=folder, rollouts=rollouts, plugin={"min_agreement": 0}, **settings)


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if "roll" not in path.name}


def _export_train_export(source, target, layout):
    """The log-probs before and after one step, and the step's gradient norm."""
    job, checkpoint = _job(source, TrainJob, parallel=layout, lr=1e-2), Checkpoint(source)
    data = Dataset(_job(source).load_rollouts(), job)
    chunks = build_model(job, checkpoint)
    export_weights(chunks, checkpoint, target / "loaded")
    model, optimizer = build_optimizer(chunks, job.lr)
    moe, batches = ext.attach(model), data.micro_batches()

    def forward_step(batches, chunk):
        batch = next(batches)
        counted = batch.target >= 0
        with moe.live(batch.samples):
            losses = chunk(**batch.inputs, labels=batch.labels)
        return losses, lambda losses: (losses[counted].sum(), counted.sum(dtype=torch.int), {})

    before = score(model, data, batches)
    forward_backward(forward_step, model, batches)
    _, grad_norm, _ = optimizer.step()
    export_weights(model, checkpoint, target / "trained")
    after = score(model, data, batches)
    moe.detach()
    parallel_state.destroy_model_parallel()
    return before, after, float(grad_norm)


def _in_transformers(source, target):
    model = families.load(source)
    before = families.logprobs(model)
    model(families.TOKENS[None], labels=families.TOKENS[None]).loss.backward()
    grad_norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    return before, families.logprobs(families.load(target / "trained")), grad_norm.item()


@pytest.fixture(scope="module", params=layouts.quick(LAYOUTS, "tp2-pp2-ep2"))
def trained(request, saved, tmp_path_factory):
    """The exports' folder, and for each model our results and those of transformers."""
    layout, root = LAYOUTS[request.param], tmp_path_factory.mktemp("exports")

    def each(function, *args):
        ext.apply_patches()
        return {name: function(saved / name, root / name, *args) for name in families.MODELS}

    world = _job(saved, parallel=layout).parallel.min_ranks
    ours = ranks.run(world, each, _export_train_export, layout)[0]
    return root, ours, ranks.run(1, each, _in_transformers)[0]


@pytest.mark.parametrize("name", families.MODELS)
def test_a_family_loads_trains_and_exports(name, saved, trained):
    root, ours, theirs = trained
    (before, after, grad_norm), expected = ours[name], theirs[name]
    assert (before - expected[0]).abs().max() < 1e-4
    assert grad_norm == pytest.approx(expected[2], rel=1e-4)
    assert _files(root / name / "loaded") == _files(saved / name)
    assert (after - expected[1]).abs().max() < 1e-4 and (after - before).abs().max() > 0.1


def _single_file(source, folder, change):
    """A copy of a checkpoint, after `change(weights)`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    weights = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _export(source, folder, **settings):
    checkpoint = Checkpoint(source)
    export_weights(build_model(_job(source, **settings), checkpoint), checkpoint, folder)
    parallel_state.destroy_model_parallel()


def test_an_export_keeps_dtypes_draft_layers_and_the_tokenizer(tmp_path):
    def as_published(weights):
        weights["model.layers.4.eh_proj.weight"] = torch.randn(8, 16)
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights.update({k: v.bfloat16() for k, v in weights.items() if "correction" not in k})

    fp32 = jobs.data.MODELS["glm4moe"]
    bf16 = _single_file(fp32, tmp_path / "bf16", as_published)
    (bf16 / "config.json").chmod(0o644)
    families.edit_config(bf16, tie_word_embeddings=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "tiktoken.model", "modeling_x.py"):
        (bf16 / name).write_text(name)
    expected = _files(bf16)
    (bf16 / "pytorch_model.bin").write_text("weights that an export would outdate")

    def export_all():
        layout = {"pp": 2, "vpp": 2, "ranks": 4}
        _export(bf16, tmp_path / "same", parallel=layout, dtype="bf16")
        _export(bf16, tmp_path / "widened", parallel=layout, dtype="fp32")
        _export(fp32, tmp_path / "rounded", parallel=layout, dtype="bf16")

    ranks.run(4, export_all)
    assert _files(tmp_path / "same") == expected == _files(tmp_path / "widened")
    rounded = load_file(tmp_path / "rounded" / "model.safetensors")
    for name, tensor in load_file(fp32 / "model.safetensors").items():
        assert rounded[name].equal(tensor if "correction" in name else tensor.bfloat16().float())


def _message(function, *args, **kwargs):
    with pytest.raises(ext.MoeExtError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_a_failed_export_is_one_error_on_every_rank_and_leaves_nothing(saved, tmp_path):
    source, out = _single_file(saved / "qwen3", tmp_path / "source", len), tmp_path / "out"
    weights, expected = source / "model.safetensors", _files(source)

    def fail_then_succeed():
        checkpoint = Checkpoint(source)
        chunks = build_model(_job(source, parallel={"ep": 2}), checkpoint)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (weights.stat().st_size // 2, limits[1]))
        messages = [_message(export_weights, chunks, checkpoint, out / "step")]
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        if dist.get_rank() == 0:
            weights.unlink()
        messages.append(_message(export_weights, chunks, checkpoint, out / "step"))
        if dist.get_rank() == 0:
            assert list(out.iterdir()) == []
            weights.write_bytes(expected[weights.name])
        export_weights(chunks, checkpoint, out / "step")
        return [*messages, _message(export_weights, chunks, checkpoint, out / "step")]

    first, second = ranks.run(2, fail_then_succeed)
    assert first == second
    assert "File too large). Free some space" in first[0]
    assert f"Keep {weights} readable" in first[1] and "never overwritten" in first[2]
    assert [path.name for path in out.iterdir()] == ["step"] and _files(out / "step") == expected


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3", {"model_type": "olmoe"}, "in your own trainer (docs/guide/loop.md)"),
        ("qwen3", {"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 0.5}}, "YaRN with factor=0.5"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4}}, "has no rope_theta"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("mixtral", {"sliding_window": 64}, "sliding_window=64"),
        ("kimi-yarn", {"rope_interleave": False}, "rope_interleave=false"),
        ("kimi-yarn", {"scoring_func": "softmax"}, 'scoring_func="softmax"'),
        ("kimi-yarn", {"norm_topk_prob": False}, "norm_topk_prob=false"),
        ("deepseek-yarn", {"topk_group": 1}, "topk_group=1"),
    ],
)
def test_what_megatron_would_get_wrong_is_refused(name, change, message, saved, tmp_path):
    families.edit_config(shutil.copytree(saved / name, tmp_path / name), **change)
    assert message in _message(Checkpoint, tmp_path / name)


def test_an_index_cannot_lead_an_export_out_of_its_folder(saved, tmp_path):
    shutil.copy(saved / "qwen3" / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../a"}}')
    assert "outside its folder" in _message(Checkpoint, tmp_path)


def test_tp_must_divide_the_latent_channels(saved, tmp_path):
    folder = shutil.copytree(saved / "kimi-yarn", tmp_path / "model")
    families.edit_config(folder, q_lora_rank=21)
    layout = _job(folder, parallel={"tp": 2}).parallel
    assert "the 21 latent query channels" in _message(layout.check, Checkpoint(folder), 2)


def test_tied_copies_that_differ_are_refused(saved, tmp_path):
    folder = shutil.copytree(saved / "mixtral", tmp_path / "model")
    families.edit_config(folder, tie_word_embeddings=True)
    [message] = ranks.run(1, lambda: _message(build_model, _job(folder), Checkpoint(folder)))
    assert "Set tie_word_embeddings to false" in message


def test_block_fp8_is_refused_and_its_bf16_copy_loads(saved, tmp_path):
    pytest.importorskip("accelerate", reason="transformers needs it to read FP8")
    exact = {}

    def quantize(weights):
        for name in [name for name in weights if "_proj" in name]:
            blocks = weights[name].unflatten(1, (-1, 2)).unflatten(0, (-1, 2))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            fp8 = (blocks / scale).to(torch.float8_e4m3fn)
            exact[name] = (fp8.float() * scale).view_as(weights[name])
            weights[name] = fp8.view_as(weights[name])
            weights[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()

    fp8, copy = _single_file(saved / "deepseek-yarn", tmp_path / "fp8", quantize), tmp_path / "copy"
    assert "quantized weights" in _message(Checkpoint, fp8)  # even if the config is silent
    published = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    families.edit_config(fp8, quantization_config=published | {"weight_block_size": [2, 2]})
    assert "FineGrainedFP8Config(dequantize=True)" in _message(Checkpoint, fp8)

    def remedy():
        from transformers import AutoModelForCausalLM, FineGrainedFP8Config

        plain = FineGrainedFP8Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(fp8, quantization_config=plain)
        model.save_pretrained(copy)
        _export(copy, tmp_path / "export")

    ranks.run(1, remedy)
    exported = load_file(tmp_path / "export" / "model.safetensors")
    for name, tensor in exact.items():
        torch.testing.assert_close(exported[name].float(), tensor, rtol=1e-2, atol=0)
