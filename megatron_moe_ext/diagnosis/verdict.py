"""Whether the trainer's log-probs are further from the engine's than rounding explains, and why.

Shapes: B rollouts, N counted tokens in all of them, n some of those, t temperatures.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import finite_number, number_array, positive_number
from megatron_moe_ext.diagnosis.causes import LOW
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.diagnosis.mismatch import counted_logprobs
from megatron_moe_ext.errors import MoeExtError

MAX_K3 = 5e-3
_TEMPERATURES = [step / 20 for step in (*range(2, 30), *range(30, 41, 2))]
_RESCORED_ROLLOUTS, _RESCORED_TOKENS = 8, 512
_ONE_ROLLOUT = 5  # how many times the limit a single rollout may reach
_AGREES = 0.9
_LEAST_KEPT = -2.5  # the log of the least mass that top-p or top-k is taken to keep
_FEWEST = 30  # tokens on which a cause is tested
# The mean of trainer over engine is 1 whatever their weights. Truncation makes it the mass kept.
LEAST_RATIO = 0.99
# In a step: the tokens that a stop needs, and the ratio of temperatures that drift does not reach.
_PROOF_TOKENS, _BEYOND_DRIFT = 500, 1.35

Rescore = Callable[[np.ndarray, list[float]], ArrayLike]

_PROCESSED = (
    "Log-probs taken after top-p, top-k or penalties differ from the trainer's too. Ask the "
    "engine for raw ones (vLLM's logprobs_mode=raw_logprobs), and score at temperature 1."
)
_REMEDIES = {
    "not_logprobs": "Pass log-probs, not logits or losses, and mask out padding and tokens that "
    "the engine did not score. If the trainer's are NaN, look for NaN in its weights.",
    "logprob_shift": "The logits at one position score the next token. Shift one side to match.",
    "routes": "Check that each rollout has its own routes, for the same tokens and layers. "
    "moe-ext replay names the usual faults.",
    "temperature": "Divide the trainer's logits by the engine's temperature: --temperature {:g} "
    f"for moe-ext replay. {_PROCESSED}",
    "truncation": _PROCESSED,
    "weights": "Check that the trainer and the engine hold the same weights and model settings, "
    "and that each rollout has its own log-probs. Reset the prefix cache after each weight "
    "update. Then compare tensor dumps. "
    f"{_PROCESSED} For a quantized engine or rollouts of older weights, raise max_k3 (--max-k3).",
    "unknown": "Save these rollouts, and run moe-ext replay on them with the engine's weights.",
}
_IN_STEP = {
    "temperature": "Give the trainer the engine's temperature, and have the engine include it in "
    "its log-probs: vLLM with logprobs_mode=processed_logprobs.",
    "truncation": "The trainer normalises over tokens that the engine could not sample, which "
    "biases the ratio. Turn top-p and top-k off, or replay the sampling mask.",
    "weights": "Check that the last weight update reached every engine whole. For a quantized "
    "engine or an asynchronous run, raise max_k3 in the config.",
}
TRUNCATED: Finding[str] = Finding(
    cause="truncation",
    evidence="The engine samples with top-p or top-k, and the trainer does not follow it.",
    remedy=_IN_STEP["truncation"],
)


def diagnose_logprobs(
    trainer_logprobs: ArrayLike,
    rollout_logprobs: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    agreement: float | None = None,
    own_logprobs: ArrayLike | None = None,
    temperature: float = 1.0,
    max_k3: float = MAX_K3,
    rescore: Rescore | None = None,
) -> dict[str, Any]:
    """Say whether two sets of log-probs differ by more than rounding, and name the likely cause.

    Pass those of the weights that generated the rollouts. Nothing is reduced over ranks.

    The result is ready for JSON. It has the counted `tokens`, their `capped_k3` (the k3 in which no
    token counts for more than 1), `max_k3`, and `findings`, which is empty if all is well. Each has
    `cause`, `rollouts` (their indices), `evidence`, `remedy`, and the `temperature` if one fits.

    Args:
        trainer_logprobs: `[rollouts, tokens]`, a list of sequences, or one sequence.
        rollout_logprobs: The engine's, in the same shape.
        mask: Set at the generated tokens, in the same shape.
        agreement: The step's `moe/agreement`. It turns the cause `unknown` into `weights` from 90%
            and `routes` below 50%, if the wrong rollouts hold most of the tokens.
        own_logprobs: The trainer's from a pass without replay. They tell routes from weights best.
        temperature: What the trainer divided its logits by.
        max_k3: The most capped k3 that is put down to rounding. Raise it for a quantized engine,
            for rollouts of older weights, or without replay.
        rescore: Tests temperatures, which are otherwise estimated from 30 tokens or more, to about
            0.1. After a mismatch it gets a boolean array that picks up to 512 of the counted
            tokens, and a list of temperatures. It returns log-probs `[picked, temperatures]`.
    """
    temperature = positive_number("temperature", temperature)
    max_k3 = positive_number("max_k3", max_k3)
    known = agreement is not None and not np.isnan(number_array("agreement", agreement)).all()
    agreement = finite_number("agreement", agreement) if known else None
    if agreement is not None and not 0 <= agreement <= 1:
        raise MoeExtError(f"agreement is {agreement}. Pass a share from 0 to 1.")
    trainer, engine, rollout = counted_logprobs(trainer_logprobs, rollout_logprobs, mask)
    own = None
    if own_logprobs is not None:
        own = counted_logprobs(own_logprobs, rollout_logprobs, mask)[0]
    return _judge(_Scores(trainer, engine, rollout, own, agreement, temperature, rescore), max_k3)


def in_step(
    trainer: np.ndarray, engine: np.ndarray, rollout: np.ndarray, max_k3: float, first: bool
) -> list[Finding[int]]:
    """The verdict on `[N]` tokens of a step, whose routes are judged apart.

    Training can sharpen a policy as a lower temperature does. So a small ratio of temperatures
    stops only the `first` step, in which the engine has the trainer's weights.
    """
    findings = []
    for found in _judge(_Scores(trainer, engine, rollout), max_k3)["findings"]:
        cause, evidence = found["cause"], found["evidence"]
        # Among many rollouts, some short one fits any pattern by chance.
        tokens = np.isin(rollout, found["rollouts"]).sum()
        stops = bool(tokens >= min(_PROOF_TOKENS, max(len(rollout) / 2, _FEWEST)))
        if cause == "temperature":
            evidence += " That takes the trainer's as 1."
            stops &= first or abs(math.log(found["temperature"])) > math.log(_BEYOND_DRIFT)
        elif cause == "not_logprobs":
            stops &= bool((are_logprobs(trainer) & are_logprobs(engine)).mean() < 0.5)
        else:
            stops &= cause == "logprob_shift"
        cause = "weights" if cause == "unknown" else cause
        remedy = _IN_STEP.get(cause, found["remedy"])
        findings.append(
            Finding(
                cause=cause,
                samples=found["rollouts"],
                evidence=evidence,
                remedy=remedy,
                stops=stops,
            )
        )
    return findings


@dataclass
class _Scores:
    trainer: np.ndarray  # [N]
    engine: np.ndarray  # [N]
    rollout: np.ndarray  # [N], ascending
    own: np.ndarray | None = None  # [N], without replay
    agreement: float | None = None
    temperature: float = 1.0
    rescore: Rescore | None = None


def _judge(scores: _Scores, max_k3: float) -> dict[str, Any]:
    findings, valid = [], np.ones(len(scores.rollout), bool)
    for side, values in {"trainer": scores.trainer, "engine": scores.engine}.items():
        bad = ~are_logprobs(values)
        if bad.any():
            evidence = (
                f"{bad.sum()} of the {side}'s {len(bad)} log-probs are NaN, infinite or above 0. "
                f"The first is {values[bad][0]:g}, in rollout {scores.rollout[bad][0]}."
            )
            findings.append(_finding("not_logprobs", scores.rollout[bad], evidence))
        valid &= ~bad
    k3 = capped_k3(scores.trainer[valid], scores.engine[valid])
    if numbers := wrong_rollouts(k3, scores.rollout[valid], max_k3):
        findings.append(_explain(scores, valid & np.isin(scores.rollout, numbers), max_k3))
    elif (kept := _mass_kept(scores.trainer[valid], scores.engine[valid])) is not None:
        evidence = f"The trainer's probabilities are {kept:.1%} of the engine's on average."
        findings.append(_finding("truncation", scores.rollout[valid], evidence))
    capped = float(k3.mean()) if len(k3) else None
    return {"tokens": len(valid), "capped_k3": capped, "max_k3": max_k3, "findings": findings}


def are_logprobs(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values) & (values < 0.01))


def capped_k3(trainer: np.ndarray, engine: np.ndarray) -> np.ndarray:
    """Each token's k3, at most 1, or one rare token would outweigh thousands. NaN counts as 1."""
    d = np.clip(trainer - engine, -2, 2)
    return np.asarray(np.fmin(np.expm1(d) - d, 1))


def wrong_rollouts(k3: np.ndarray, rollout: np.ndarray, max_k3: float) -> list[int]:
    """Those that stand out, or all that are past the limit if the others are past it together."""
    total, tokens = np.bincount(rollout, k3), np.bincount(rollout)
    # Few tokens give a noisy mean, and among many rollouts some short one meets a rare token.
    luck = (1 + math.log(np.count_nonzero(tokens) or 1)) / 2
    wrong = total > _ONE_ROLLOUT * max_k3 * tokens + luck
    if total[~wrong].sum() > max_k3 * tokens[~wrong].sum() + 0.5:
        wrong = total > max_k3 * tokens
    return list(np.flatnonzero(wrong).tolist())


def _explain(scores: _Scores, wrong: np.ndarray, max_k3: float) -> dict[str, Any]:
    trainer, engine, rollout = scores.trainer[wrong], scores.engine[wrong], scores.rollout[wrong]
    k3 = capped_k3(trainer, engine).mean()
    # The agreement of all tokens says little about a few of them.
    agreement = scores.agreement if wrong.mean() > 0.5 else None
    lead = "The log-probs differ by more than rounding"
    if agreement is not None and agreement >= _AGREES:
        lead = "The routes agree and the log-probs do not"
    lead += f": capped k3 is {k3:.2g} in these rollouts, and the limit is {max_k3:g}."

    def found(cause: str, evidence: str, **more: float) -> dict[str, Any]:
        return _finding(cause, rollout, f"{lead} {evidence}", **more)

    if scores.own is not None and (own := capped_k3(scores.own[wrong], engine).mean()) < k3 / 2:
        return found("routes", f"With the router's own top-k it is only {own:.2g}.")
    if side := _shifted(trainer, engine, rollout):
        return found("logprob_shift", f"The trainer's fit the engine's of one token {side}.")
    if scores.rescore is not None:
        some, table = _rescored(scores.rescore, scores.rollout, wrong)
        if fit := _rescored_temperature(scores.trainer[some], scores.engine[some], table, max_k3):
            return found("temperature", fit[1], temperature=fit[0])
    if _truncated(trainer, engine):
        return found("truncation", "The engine's are never lower, as after top-p or top-k.")
    if scores.rescore is None and (ratio := _sharpening(trainer, engine)):
        near = max(round(scores.temperature / ratio * 20) / 20, 0.05)
        evidence = f"They differ as a temperature of about {near:g} in the engine would make them."
        return found("temperature", evidence, temperature=near)
    sure = trainer[engine == 0]
    if (sure < -0.05).sum() > max(len(engine) / 20, 3) and np.quantile(sure, 0.01) > _LEAST_KEPT:
        evidence = "The engine is certain of likely tokens, as after top-p or a low temperature."
        return found("truncation", evidence)
    if scores.own is not None:
        return found("weights", "Neither the router's own top-k nor another temperature fits.")
    if agreement is not None and agreement >= _AGREES:
        return found("weights", "The difference does not look like a temperature.")
    if agreement is not None and agreement < LOW:
        evidence = f"Agreement is {agreement:.0%}. Weights that are far off can also cause that."
        return found("routes", evidence)
    return found("unknown", "It does not look like a temperature. Routes or weights may be wrong.")


def _shifted(trainer: np.ndarray, engine: np.ndarray, rollout: np.ndarray) -> str | None:
    pairs = np.flatnonzero(rollout[1:] == rollout[:-1])
    for side, (a, b) in {"later": (pairs, pairs + 1), "earlier": (pairs + 1, pairs)}.items():
        before = capped_k3(trainer[a], engine[a]).sum()
        after = capped_k3(trainer[a], engine[b]).sum()
        if len(pairs) >= _FEWEST and after < before / 10:
            return side
    return None


def _truncated(trainer: np.ndarray, engine: np.ndarray) -> bool:
    """Top-p and top-k divide each probability by the mass that they keep, so none falls."""
    if len(trainer) < _FEWEST:
        return False
    low, high = np.quantile(trainer - engine, [0.01, 0.99])
    return bool(high < 0.05 and (low > _LEAST_KEPT or not engine.any()))


def _mass_kept(trainer: np.ndarray, engine: np.ndarray) -> float | None:
    """The mean ratio, if it shows a truncation. Noise moves about as many tokens up as down."""
    gap = np.clip(trainer - engine, -20, 20)
    if len(gap) < _FEWEST or (gap > 0.05).sum() * 4 >= (gap < -0.05).sum():
        return None
    ratio = np.exp(gap)
    sure = ratio.mean() + 5 * ratio.std() / math.sqrt(len(gap)) < LEAST_RATIO
    return float(ratio.mean()) if sure else None


def _rescored(
    rescore: Rescore, rollout: np.ndarray, wrong: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Some `wrong` tokens `[N]` of a few rollouts, to keep the pass short, and their `[n, t]`."""
    numbers, counts = np.unique(rollout[wrong], return_counts=True)
    longest = numbers[counts.argsort()[-_RESCORED_ROLLOUTS:]]
    places, some = np.flatnonzero(wrong & np.isin(rollout, longest)), np.zeros_like(wrong)
    some[places[:: math.ceil(len(places) / _RESCORED_TOKENS)]] = True
    table = number_array("The result of rescore", rescore(some.copy(), list(_TEMPERATURES)))
    if table.shape != (wanted := (int(some.sum()), len(_TEMPERATURES))):
        raise MoeExtError(
            f"rescore returned the shape {table.shape}. Return {wanted}: a row for each token "
            "that it is asked for, and a column for each temperature."
        )
    return some, table


def _rescored_temperature(
    trainer: np.ndarray, engine: np.ndarray, table: np.ndarray, max_k3: float
) -> tuple[float, str] | None:
    """The temperature that fits and the evidence, from the log-probs `[n, t]`."""
    before = capped_k3(trainer, engine).mean()
    after = capped_k3(table, engine[:, None]).mean(axis=0)
    best = int(after.argmin())
    if after[best] < min(max_k3, before / 2) and len(engine) > 2:
        fit = _TEMPERATURES[best]
        return fit, f"Temperature {fit:g} would fit: it leaves {after[best]:.2g}."
    # A lower temperature makes up for a part of a truncation, so the best fit would be too low.
    cut = [t for t, column in enumerate(table.T) if _truncated(column, engine)]
    if cut and after[cut].min() < before / 2 and not _truncated(trainer, engine):
        fit = _TEMPERATURES[cut[int(after[cut].argmin())]]
        return fit, f"A temperature of about {fit:g} and then top-p or top-k would fit."
    return None


def _sharpening(trainer: np.ndarray, engine: np.ndarray) -> float | None:
    """The trainer's temperature over the engine's, if such a ratio explains the log-probs.

    A ratio r turns a token's log-odds x into r x + (r - 1) H, where H is the Renyi entropy of the
    other tokens. H varies little, so the log-odds lie near a line of slope r. Noise has slope 1.
    """
    usable = (np.maximum(trainer, engine) < -1e-5) & (np.minimum(trainer, engine) > -50)
    if usable.sum() < _FEWEST:
        return None
    x, y = (side[usable] - np.log(-np.expm1(side[usable])) for side in (trainer, engine))
    if not (x.std() and y.std()) or np.corrcoef(x, y)[0, 1] < 0.75:
        return None
    ratio = y.std() / x.std()
    rest = y - ratio * x
    explained = rest.var() < np.square(y - x).mean() / 3 and rest.std() < 2 * abs(ratio - 1)
    return float(ratio) if explained else None


def _finding(cause: str, rollout: np.ndarray, evidence: str, **more: float) -> dict[str, Any]:
    numbers, remedy = np.unique(rollout).tolist(), _REMEDIES[cause].format(*more.values())
    return dict(cause=cause, rollouts=numbers, layer=None, evidence=evidence, remedy=remedy, **more)
