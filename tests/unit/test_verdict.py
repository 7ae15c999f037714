"""`diagnose_logprobs` on log-probs of tokens that are sampled from seeded logits."""

import json

import numpy as np
import pytest
import torch

from megatron_moe_ext import MoeExtError, diagnose_logprobs

ROLLOUTS, TOKENS = 64, 40


def noisy(size):
    return lambda logits: logits + size * torch.randn_like(logits)


def top_p(logits, p):
    values, order = logits.sort(descending=True)
    beyond = values.softmax(-1).cumsum(-1) - values.softmax(-1) > p
    return logits.scatter(-1, order, values.masked_fill(beyond, -torch.inf))


def sample(engine=lambda logits: logits, trainer=None, spread=4.0, seed=0):
    """The trainer's and the engine's `[ROLLOUTS, TOKENS]`. The trainer rounds like bf16."""
    torch.manual_seed(seed)
    logits = torch.randn(ROLLOUTS, TOKENS, 100) * spread * (0.5 + torch.rand(ROLLOUTS, TOKENS, 1))
    sides = [(trainer or noisy(0.05))(logits), engine(logits)]
    tokens = torch.distributions.Categorical(logits=sides[1]).sample()[..., None]
    return [side.log_softmax(-1).gather(-1, tokens)[..., 0] for side in sides]


def findings(*arguments, **options):
    verdict = diagnose_logprobs(*arguments, **options)
    assert json.loads(json.dumps(verdict, allow_nan=False)) == verdict
    return verdict["findings"]


def causes(*arguments, **options):
    return [found["cause"] for found in findings(*arguments, **options)]


@pytest.mark.parametrize("seed", range(5))
def test_rounding_passes_in_any_number_of_tokens_and_with_a_rare_outlier(seed):
    trainer, engine = sample(seed=seed)
    for rows, columns in [(1, 1), (1, 5), (64, 1), (64, 40)]:
        assert causes(trainer[:rows, :columns], engine[:rows, :columns]) == []
    engine[3, 7] -= 12
    assert causes(trainer, engine) == []


@pytest.mark.parametrize("spread", [1.5, 4.0])
@pytest.mark.parametrize("temperature", [0.5, 0.7, 1.3])
def test_a_temperature_shows_in_the_logprobs_alone(temperature, spread):
    [found] = findings(*sample(lambda logits: logits / temperature, spread=spread))
    assert found["cause"] == "temperature"
    assert found["temperature"] == pytest.approx(temperature, abs=0.11)


def test_rescoring_finds_the_temperature_on_a_few_rollouts_of_the_counted_tokens():
    torch.manual_seed(0)
    logits, counted = 3 * torch.randn(ROLLOUTS, 100, 50), torch.rand(ROLLOUTS, 100) < 0.8
    tokens = torch.distributions.Categorical(logits=logits / 0.65).sample()
    asked = []

    def at(temperature):
        return torch.distributions.Categorical(logits=logits / temperature).log_prob(tokens)

    def rescore(some, temperatures):
        asked.append(counted.nonzero()[some, 0])
        return torch.stack([at(value)[counted][some] for value in temperatures], 1)

    [found] = findings(at(1), at(0.65), counted, rescore=rescore)
    assert found["temperature"] == 0.65 and "would fit" in found["evidence"]
    assert not findings(at(1), at(1), counted, rescore=rescore)
    [rollouts] = asked
    assert len(rollouts) <= 512 and len(rollouts.unique()) == 8
    with pytest.raises(MoeExtError, match="a column for each temperature"):
        findings(at(1), at(0.65), counted, rescore=lambda *arguments: rescore(*arguments).T)


def test_a_trainer_that_applies_a_temperature_to_raw_logprobs():
    [found] = findings(*sample(trainer=lambda logits: logits / 0.7), temperature=0.7)
    assert found["temperature"] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("p", [0, 0.7])
def test_top_p_and_greedy_logprobs(p):
    assert causes(*sample(lambda logits: top_p(logits, p)), agreement=0.98) == ["truncation"]


@pytest.mark.parametrize("size", [0.3, 1, 5])
@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_noise_is_no_temperature_and_the_routes_decide_its_cause(side, size):
    trainer, engine = sample(**{side: noisy(size)})
    for cause, known in [
        ("unknown", {}),
        ("unknown", {"agreement": float("nan")}),
        ("unknown", {"agreement": 0.77}),
        ("weights", {"agreement": torch.tensor(0.98)}),
        ("routes", {"agreement": 0.1}),
        ("routes", {"agreement": 0.98, "own_logprobs": engine}),
        ("weights", {"agreement": 0.1, "own_logprobs": trainer}),
    ]:
        assert causes(trainer, engine, **known) == [cause]
    assert causes(trainer, engine, max_k3=1) == []


def test_logprobs_that_are_off_by_one_token():
    trainer, engine = sample()
    [found] = findings(trainer[:, 1:], engine[:, :-1])
    assert found["cause"] == "logprob_shift" and "one token later" in found["evidence"]
    assert "one token earlier" in findings(trainer[:, :-1], engine[:, 1:])[0]["evidence"]


def test_one_wrong_rollout_among_many_is_not_put_down_to_weights():
    trainer, engine = sample()
    trainer[41] -= torch.rand(TOKENS) * (torch.arange(TOKENS) % 2) * 4
    assert diagnose_logprobs(trainer, engine)["capped_k3"] < 5e-3
    trainer[41, 0] = 0
    [found] = findings(trainer, engine, agreement=0.97)
    assert (found["cause"], found["rollouts"]) == ("unknown", [41])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3.0])
@pytest.mark.parametrize("side", [0, 1])
def test_values_that_are_no_logprobs_count_only_under_the_mask(side, value):
    sides, mask = sample(), torch.ones(ROLLOUTS, TOKENS)
    sides[side][5, 2] = value
    [found] = findings(*sides)
    assert (found["cause"], found["rollouts"]) == ("not_logprobs", [5])
    assert ["trainer's", "engine's"][side] in found["evidence"]
    mask[5, 2] = 0
    assert findings(*sides, mask) == []


def test_lists_with_empty_rollouts_equal_a_padded_batch():
    trainer, engine = (side.bfloat16() for side in sample(trainer=noisy(1)))
    mask = torch.arange(TOKENS) < torch.arange(ROLLOUTS)[:, None] % TOKENS
    rows = [[row[kept] for row, kept in zip(side, mask, strict=True)] for side in (trainer, engine)]
    verdict = diagnose_logprobs(rows[0], [row.tolist() for row in rows[1]])
    assert verdict == diagnose_logprobs(trainer, engine, mask)
    assert not {0, 40} & set(verdict["findings"][0]["rollouts"])


@pytest.mark.parametrize("arguments", [([], []), ([[], []], [[], []]), ([-1.0], [-9.0], [0])])
def test_no_token_gives_no_figure_and_no_finding(arguments):
    verdict = diagnose_logprobs(*arguments)
    assert (verdict["tokens"], verdict["capped_k3"], verdict["findings"]) == (0, None, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature is 0"),
        ({"max_k3": float("nan")}, "max_k3 is nan"),
        ({"agreement": 98}, "from 0 to 1"),
        ({"agreement": [0.9, 0.8]}, "one finite number"),
        ({"own_logprobs": [-1.0, -1.0]}, "Pass one shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(MoeExtError, match=message):
        diagnose_logprobs([-1.0], [-1.0], **options)
