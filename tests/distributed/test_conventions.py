"""Layouts that the trainer does not declare, against the same batch with a `token_index`."""

from tests.support import layouts, models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
from megatron.core import parallel_state as mpu

import megatron_moe_ext as ext
from tests.support.models import Setup


def start(setup=None):
    ext.apply_patches()
    [model] = models.build(setup or Setup())
    return model


def left_padded(lengths, width=64):
    """The sequences, the batch `[b, width]` and its token index."""
    rng = np.random.default_rng(0)
    sequences = [rng.integers(1, models.VOCABULARY, length) for length in lengths]
    real = np.arange(width) >= width - np.array(lengths)[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate(sequences)
    return sequences, tokens, np.where(real, real.cumsum().reshape(real.shape) - 1, -1)


def recording(model, batch, lengths, **index):
    """Each call attaches anew, and so knows nothing of the batches before it."""
    moe = ext.attach(model)
    with torch.no_grad(), moe.record(lengths, **index) as routes:
        model(**batch)
    moe.detach()
    return routes


def gradient(model, batch, routes, **index):
    moe = ext.attach(model)
    model.zero_grad()
    with moe.step() as report, moe.replay(routes, **index):
        model(**batch).square().sum().backward()
    moe.detach()
    assert report.findings == []
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_found(model, batch, lengths, index):
    routes = recording(model, batch, lengths, token_index=index)
    assert recording(model, batch, lengths) == routes
    for parameter in model.parameters():  # so that replay makes a difference
        parameter.data += 0.02 * parameter.std().nan_to_num() * torch.randn_like(parameter)
    wanted = gradient(model, batch, routes, token_index=index)
    assert not torch.equal(gradient(model, batch, recording(model, batch, lengths)), wanted)
    return routes, wanted


@pytest.mark.parametrize("short", [1, 3, 5])
def test_left_padding(short):
    def rank():
        model, lengths = start(), [64] * 6 + [64 - short] * 2
        _, tokens, index = left_padded(lengths)
        batch = dict(input_ids=torch.tensor(tokens), position_ids=None, attention_mask=None)
        routes, wanted = assert_found(model, batch, lengths, index)
        for given in (routes, [ext.Routes(item.expert_ids) for item in routes]):
            assert torch.equal(gradient(model, batch, given), wanted)

    ranks.run(1, rank)


def test_a_layout_that_changes_is_named():
    def rank():
        model = start()
        sequences, tokens, _ = left_padded([16, 9], 16)
        moe, samples = ext.attach(model), list(map(ext.Sample, sequences))
        with moe.live(samples):
            model(torch.tensor(tokens), None, None)
        tokens[1] = np.roll(tokens[1], 9)
        with pytest.raises(ext.MoeExtError, match=r"sequence 1.*left padding"), moe.live(samples):
            model(torch.tensor(tokens), None, None)

    ranks.run(1, rank)


def test_contiguous_cp():
    def rank():
        model = start(Setup(cp=2, model=layouts.NO_POSITIONS))
        _, tokens, index = left_padded([64] * 4)
        mine = slice(
            32 * mpu.get_context_parallel_rank(), 32 * (1 + mpu.get_context_parallel_rank())
        )
        positions = torch.arange(64).expand(4, -1)[:, mine]
        batch = dict(
            input_ids=torch.tensor(tokens[:, mine]), position_ids=positions, attention_mask=None
        )
        routes, wanted = assert_found(model, batch, [64] * 4, index[:, mine])
        by_position = gradient(model, batch, [ext.Routes(item.expert_ids) for item in routes])
        by_token = gradient(model, batch | {"position_ids": None}, routes)
        assert torch.equal(by_position, wanted) and torch.equal(by_token, wanted)

    ranks.run(2, rank)


def test_a_stage_without_input_ids_cannot_go_its_own_way():
    def rank():
        setup = Setup(pp=2)
        ext.apply_patches(training.UNCHECKED)
        model = models.build(setup)
        moe = ext.attach(model)
        batches = training.micro_batches(training.samples(setup), setup)
        if mpu.is_pipeline_last_stage():
            for batch in batches:
                batch.inputs["input_ids"] = None
        training.forward_backward(model, batches, training.replaying(moe), forward_only=True)
        assert moe.last_report.metrics()["moe/proved_fraction"] == 1
        if mpu.is_pipeline_last_stage():
            batches[0].routes, batches[1].routes = batches[1].routes, batches[0].routes
        with pytest.raises(ext.MoeExtError, match="stages replayed different sequences"):
            training.forward_backward(model, batches, training.replaying(moe), forward_only=True)

    ranks.run(2, rank)


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_a_model_that_embeds_for_itself_is_proved_by_its_uncut_tokens(batching):
    """As a vision model's wrapper calls its language model."""

    def rank():
        setup = Setup(cp=2, batching=batching)
        ext.apply_patches(training.UNCHECKED)
        [model] = models.build(setup)
        moe, group = ext.attach(model), training.samples(setup)[:2]
        batch = training.micro_batch(group, setup)
        embedded = model.embedding(batch.inputs["input_ids"], batch.inputs["position_ids"])
        rows = np.stack([np.pad(item.tokens, (0, 20 - len(item.tokens))) for item in group])
        flat = np.concatenate([item.tokens for item in group])[None]

        def proved(tokens):
            given = dict(input_ids=tokens, decoder_input=embedded)
            with moe.step([batch.samples]) as report:
                model(**batch.inputs | given)
            return report.metrics()["moe/proved_fraction"]

        assert proved(None) == 0
        for tokens in map(torch.tensor, (rows, flat)):
            assert proved(tokens) == 1
            tokens[0, 2] += 1
            with pytest.raises(ext.FindingError, match="position 2 of sequence 0"):
                proved(tokens)

    ranks.run(2, rank)


def attention_under(sees):
    def forward(query, key, value, *_, **__):
        parts = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(*parts, sees, enable_gqa=True)
        return output.permute(2, 0, 1, 3).flatten(2)

    return forward


def test_a_prompt_that_is_fed_once_for_several_answers():
    """Each answer sees the prompt and itself, so the gradients are those of whole sequences."""
    prompt, answer, count = 8, 4, 4
    rng = np.random.default_rng(0)
    shared, answers = (rng.integers(models.VOCABULARY, size=n) for n in (prompt, (count, answer)))
    sequences = np.hstack([np.tile(shared, (count, 1)), answers])

    def gradients(model, losses):
        model.zero_grad()
        losses.sum().backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    def rank():
        model = start(Setup(model=layouts.NO_POSITIONS))
        whole = dict(input_ids=torch.tensor(sequences), position_ids=None, attention_mask=None)
        routes = recording(model, whole, [prompt + answer] * count)
        wanted = gradients(model, model(**whole)[:, prompt:].square())

        owner = torch.tensor([-1] * prompt + [n for n in range(count) for _ in range(answer)])
        sees = ((owner[:, None] == owner) | (owner < 0)).tril()
        for layer in model.decoder.layers:
            layer.self_attention.core_attention.forward = attention_under(sees)
        offsets = np.arange(sequences.size).reshape(sequences.shape)
        index = np.concatenate([offsets[0, :prompt], offsets[:, prompt:].ravel()])
        tokens = torch.tensor(sequences.ravel()[index])[None]
        moe = ext.attach(model)
        with moe.step() as report, moe.replay(routes, token_index=index):
            found = gradients(model, model(tokens, None, None)[:, prompt:].square())
        training.assert_close(found, wanted)
        assert report.findings == [] and report.metrics()["moe/agreement"] == 1

        sequences[1, 0] += 1  # so its prompt is not the one that was fed
        others = [
            ext.Sample(row, routes=r.expert_ids) for row, r in zip(sequences, routes, strict=True)
        ]
        with pytest.raises(ext.MoeExtError, match="leaves out offset 12"):  # noqa: SIM117
            with moe.replay(others, token_index=index):
                model(tokens, None, None)

    ranks.run(1, rank)
