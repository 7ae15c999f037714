"""A live inference engine that samples from a `Policy` and follows its weights.

`Engine` holds what any engine needs. A subclass speaks one server's protocol.
"""

import dataclasses
import shutil
import ssl
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.checks import whole_number
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, require_writable
from megatron_moe_ext.launcher.policy import Policy
from megatron_moe_ext.launcher.settings import EngineSettings, Truncation
from megatron_moe_ext.launcher.task import Reward, prompt_of, reward_of
from megatron_moe_ext.launcher.tensors import fingerprint
from megatron_moe_ext.launcher.world import on_first_rank
from megatron_moe_ext.rollouts.readers.read import parse_rollouts
from megatron_moe_ext.rollouts.rollout import Rollout
from megatron_moe_ext.settings import load_settings

# A server would fill these in from the model's generation_config.json, or from its own flags.
_SAMPLING = dict(temperature=1.0, top_p=1.0, top_k=-1, min_p=0.0, repetition_penalty=1.0)
PROBE_SAMPLING = dict(_SAMPLING, n=1, max_tokens=4, seed=0)
NO_ROUTES = "returns no routes. Start it with --enable-return-routed-experts"
_REQUESTS_AT_ONCE = 256
_PROBE_TOKENS = 130  # A prefix cache holds whole blocks, of up to 128 tokens.
_MOVED = 1e-4  # the median change in the trainer's log-probs that an engine in bf16 must show
_SAME_MODEL = 0.5  # Quantization leaves more agreement than this, and an unrelated model none.


@dataclasses.dataclass
class Reply:
    rollouts: list[Rollout]
    texts: list[str]
    cached_tokens: int  # of the prompt, which the prefix cache served


class Engine(ABC):
    """Like a `Policy`, it is made and called on every rank. Only rank 0 talks to the server."""

    _source: str  # what the server was started on, from `_check_server`
    _MASK: str  # how to make the server return sampling masks

    def __init__(
        self,
        url: str,
        policy: Policy,
        *,
        timeout: float = 300,
        weights_path: PathLike | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> None:
        given = {"url": url, "timeout": timeout, "weights_path": weights_path}
        self._settings, self._policy = load_settings(EngineSettings, given), policy
        cut = load_settings(Truncation, {"top_p": top_p, "top_k": top_k})
        self._truncation = {"top_p": cut.top_p or 1.0, "top_k": cut.top_k} if cut.top_k else {}
        self._step: int | None = None  # the policy's at the last update
        self._deadline = 0.0
        self._client = httpx.Client(  # which follows no redirect
            trust_env=False,  # no proxy and no .netrc
            verify=ssl.create_default_context(),
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self._probe, self._answer, self._is_ours = self._ask(self._connect)
        self._first_agreement = self._compare(self._answer)[1]
        self._is_ours |= self._first_agreement >= _SAME_MODEL  # or else a resume may yet show it
        self._trainers_answer: np.ndarray | None = None

    def generate(
        self,
        prompts: Sequence[Mapping[str, Any]],
        reward: Reward | None = None,
        *,
        n: int = 1,
        max_tokens: int = 256,
        seed: int | Sequence[int] = 0,
    ) -> list[Rollout]:
        """`n` rollouts of each prompt, with routes and log-probs, at the policy's temperature.

        If the engine lacks the policy's present weights, it gets them first.

        Args:
            prompts: Records with `prompt_token_ids`, or with text under `prompt`. No chat template
                is applied.
            reward: Is called on rank 0 as `reward(record, token_ids, text)`, with what was
                generated. It must return a finite number, and leave the record unchanged.
            max_tokens: The most tokens to generate for a rollout.
            seed: One or more whole numbers. Vary it from step to step.
        """
        inputs = [prompt_of(record, f"prompt {i}") for i, record in enumerate(prompts)]
        n, max_tokens = whole_number("n", n), whole_number("max_tokens", max_tokens)
        entropy = [whole_number("seed", part, 0) for part in np.atleast_1d(seed).tolist()]
        seeds = np.random.SeedSequence(entropy).generate_state(len(inputs)).tolist()
        if self._step != self._policy.moe.step_number:
            self.update_weights()

        def sample(prompt: str | list[int], seed: int) -> Reply:
            own = dict(n=n, max_tokens=max_tokens, seed=seed, temperature=self._policy.temperature)
            return self._sample(prompt, _SAMPLING | self._truncation | own, bool(self._truncation))

        def sample_all() -> list[Rollout]:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                replies = list(pool.map(sample, inputs, seeds))
            rollouts = []
            for i, (record, reply) in enumerate(zip(prompts, replies, strict=True)):
                for j, (item, text) in enumerate(zip(reply.rollouts, reply.texts, strict=True)):
                    tokens = item.token_ids[item.prompt_length :].tolist()
                    value = None if reward is None else reward_of(reward, record, tokens, text)
                    name = f"sample {j} of prompt {i}"
                    rollouts.append(dataclasses.replace(item, reward=value, name=name))
            return rollouts

        return self._ask(sample_all)

    def update_weights(self) -> None:
        """Hand over the policy's weights, reset the prefix cache, and prove that both took.

        One step's change hides in the rounding between engine and trainer. So the proof compares
        the engine with itself, on a fixed prompt that it has answered before.
        """
        if not self._is_ours and (agreement := self._compare(self._answer)[1]) < _SAME_MODEL:
            raise self._other_model(f"only {agreement:.0%} of its routes are the trainer's.")
        self._is_ours = True
        folder = on_first_rank(self._new_folder)
        try:
            self._policy.export(folder / "model")
            self._ask(lambda: self._load(folder / "model"))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        reply: Reply = self._ask(lambda: self._answer_to(self._probe))
        if reply.cached_tokens:
            raise self._error(
                f"did not reset its prefix cache: it served {reply.cached_tokens} tokens that the "
                "old weights had computed. Send all requests straight to one server"
            )
        [answer] = reply.rollouts
        logprobs, agreement = self._compare(answer)
        # What it disagreed at first is its own rounding or quantization.
        if 1 - agreement > 3 * (1 - self._first_agreement) + 0.1:
            raise self._error(
                f"computes another model after the weight update: only {agreement:.0%} of its "
                f"routes are the trainer's, and {self._first_agreement:.0%} were at the start. "
                "Look in its log. vLLM on a CPU needs --worker-cls"
            )
        unchanged = np.array_equal(np.asarray(answer.logprobs), np.asarray(self._answer.logprobs))
        if self._trainers_answer is None or not unchanged:
            self._answer, self._trainers_answer = answer, logprobs
        elif (moved := np.median(np.abs(logprobs - self._trainers_answer))) > _MOVED:
            raise self._error(
                "did not take the weight update: its log-probs are the same bit for bit, and the "
                f"trainer's have moved by {moved:.1e}. Look in its log, and send all requests "
                "straight to one server"
            )
        self._step = self._policy.moe.step_number

    def _connect(self) -> tuple[list[int], Rollout, bool]:
        """The probe, its answer, and whether the server was started on the policy's files."""
        length = min(_PROBE_TOKENS, self._check_server() - 4)
        probe, known = np.random.default_rng(0).integers(128, size=length).tolist(), None
        with suppress(MoeExtError, OSError):  # a name on a hub, or another machine's folder
            known = fingerprint(Path(self._source)) == fingerprint(self._policy._setup.model)
        if known is False:
            raise self._other_model(f"it was started on {self._source}, which holds other files.")
        return probe, self._answer_to(probe).rollouts[0], bool(known)

    def _compare(self, answer: Rollout) -> tuple[np.ndarray, float]:
        """The trainer's log-probs of the probe, and its agreement with the answer's routes."""
        whole = dataclasses.replace(answer, prompt_length=1, logprobs=None, sampling_mask=None)
        scores = self._policy.score([whole], "off", observe=True)
        agreement = ext.route_agreement(scores.own_routes or [], [answer.routes])
        return scores.logprobs[: len(self._probe) - 1], agreement

    def _answer_to(self, probe: list[int]) -> Reply:
        """With no top-p, or a set of one token would hide a weight update."""
        sampling = PROBE_SAMPLING | self._truncation | {"top_p": 1.0}
        return self._sample(probe, sampling, bool(self._truncation))

    def _new_folder(self) -> Path:
        parent = self._settings.weights_path or tempfile.gettempdir()
        require_writable(parent)
        folder = Path(tempfile.mkdtemp(prefix="moe-ext-weights-", dir=parent)).resolve()
        if self._settings.weights_path:
            folder.chmod(0o755)  # the server may be another user's
        return folder

    def _ask(self, requests: Any) -> Any:
        """Make these requests on rank 0, within one timeout."""
        self._deadline = time.monotonic() + self._settings.timeout
        return on_first_rank(requests)

    def _request(self, method: str, path: str, body: object = None, *, remedy: str) -> Any:
        url, left = self._settings.url + path, max(self._deadline - time.monotonic(), 1e-3)
        headers = self._credentials()
        try:
            reply = self._client.request(method, url, json=body, headers=headers, timeout=left)
        except httpx.TimeoutException:
            raise self._error(
                f"did not answer {path} within {self._settings.timeout:g} s. Raise the engine's "
                "timeout, or look in its log"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._error(f"cannot be reached ({error}). Start it, or check the url") from None
        with suppress(ValueError):
            if reply.status_code == 200:
                return reply.json() if reply.content else {}
        status = reply.status_code
        raise self._error(f"answered {path} with HTTP {status}: {reply.text:.400}. {remedy}")

    def _rollouts(self, reply: Any, masked: bool) -> list[Rollout]:
        try:
            found = parse_rollouts(reply, model=self._policy.shape)
        except MoeExtError as error:
            raise self._other_model(str(error)) from None
        if not all(isinstance(item, Rollout) for item in found):
            raise self._error("aborted a request. Look in its log, and run again to resume")
        if masked and not all(item.sampling_mask for item in found):
            raise self._error(f"returns no sampling mask, which top_p and top_k need. {self._MASK}")
        return found

    def _other_model(self, evidence: str) -> MoeExtError:
        return self._error(
            f"serves what seems to be another model: {evidence} Check the url, or start the "
            f"server anew on {self._policy._setup.model}"
        )

    def _credentials(self) -> dict[str, str]:
        return {}

    def _error(self, text: str) -> MoeExtError:
        return MoeExtError(f"The engine at {self._settings.url} {text}.")

    @abstractmethod
    def _check_server(self) -> int:
        """Raise unless the server is fit for the loop. Returns its longest sequence."""

    @abstractmethod
    def _sample(self, prompt: str | list[int], sampling: dict[str, Any], masked: bool) -> Reply:
        """`sampling` has vLLM's keys. `masked` asks for the sampling masks."""

    @abstractmethod
    def _load(self, folder: Path) -> None:
        """Load a Hugging Face folder, and reset the prefix cache."""
