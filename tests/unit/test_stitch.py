import pickle
from dataclasses import replace

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.rollouts.readers.read import read_rollouts
from megatron_moe_ext.rollouts.rollout import Rollout, stitch
from megatron_moe_ext.rollouts.routes import Routes, declared
from megatron_moe_ext.rollouts.sample import Sample
from tests.support.data import DATA, rollouts_file
from tests.support.replies import content, random_ids, rollout_of

pytestmark = pytest.mark.filterwarnings("error")
FIRST, SECOND, ONE_TOO_LATE, WHOLE = read_rollouts(rollouts_file("qwen3moe_dense0", "multi_turn"))


def constant(rows, experts):
    return np.tile(experts, (rows, 1, 1))


def test_real_turns_stitch_to_the_whole_capture():
    assert FIRST.next_start(SECOND.token_ids[: SECOND.prompt_length]) == 69
    assert SECOND.routes.holes() == [range(69)]
    joined, shared = stitch([FIRST, SECOND]), SECOND.prompt_length  # the two sampled other tokens
    assert joined.routes.truncate(shared) == WHOLE.routes.truncate(shared)
    assert np.array_equal(joined.routes.expert_ids[69:], SECOND.routes.expert_ids[69:])
    assert content(joined)[:3] == content(SECOND)[:3]


def test_real_http_turns():
    [first] = read_rollouts(DATA / "http" / "completions.response.json")
    [second] = read_rollouts(DATA / "http" / "completions_turn2.response.json", start=81)
    assert first.next_start(second.token_ids[: second.prompt_length]) == 81
    assert stitch([first, second]).routes.holes() == []


def test_an_offset_one_too_large_leaves_a_gap():
    message = "routes for 1 of its tokens, first at position 69. A training step reports .* stops"
    with pytest.warns(MoeExtWarning, match=message):
        joined = stitch([FIRST, ONE_TOO_LATE])
    assert joined.routes.holes() == [range(69, 70)]
    assert joined.next_start(np.r_[joined.token_ids, 5]) == 69


def test_an_aborted_turn_adds_nothing_and_excuses_nothing():
    aborted = Sample(SECOND.token_ids[: SECOND.prompt_length], SECOND.prompt_length)
    assert content(stitch([FIRST, aborted, SECOND])) == content(stitch([FIRST, SECOND]))
    assert stitch([FIRST, aborted]) is aborted
    with pytest.warns(MoeExtWarning, match="routes for 69 of its tokens"):
        assert not declared(stitch([aborted, SECOND]).routes).any()


def test_a_resumed_rollout_keeps_the_rows_that_sampled_its_tokens():
    turns = [rollout_of(constant(4, [0, 1])), rollout_of(constant(7, [2, 3]))]
    assert stitch(turns).routes.expert_ids[:, 0].tolist() == [[0, 1]] * 4 + [[2, 3]] * 3 + [
        [-1, -1]
    ]


def test_a_turn_counts_only_up_to_its_first_changed_token():
    first = rollout_of(constant(4, [0, 1]), [5, 6, 7, 8, 9])
    second = rollout_of(constant(5, [2, 300]), [5, 6, 0, 8, 9, 1])
    assert first.next_start(second.token_ids) == 2
    assert stitch([first, second]).routes.expert_ids[:, 0, 1].tolist() == [1, 1, 300, 300, 300, -1]


def test_zeros_in_an_earlier_turn_do_not_replace_routes():
    turns = [rollout_of([[[0, 0]], [[1, 3]]]), rollout_of(constant(3, [2, 4]))]
    assert stitch(turns).routes.expert_ids[:3, 0].tolist() == [[2, 4], [1, 3], [2, 4]]


def test_the_offset_stays_below_the_prompts_length():
    assert FIRST.next_start(FIRST.token_ids[:10]) == 9


@pytest.mark.parametrize("seed", range(10))
def test_following_next_start_leaves_no_gap(seed):
    rng = np.random.default_rng(seed)
    turns, tokens, wanted = [], [], []
    for _ in range(5):
        kept = len(tokens) if rng.random() < 0.5 else int(rng.integers(len(tokens) + 1))
        prompt = tokens[:kept] + [100 + len(turns)] * int(rng.integers(1, 4))
        start = stitch(turns).next_start(prompt) if turns else 0
        tokens = prompt + rng.integers(50, size=rng.integers(1, 6)).tolist()
        ids = random_ids(rng, len(tokens) - 1 - start, 2, 2, 8)
        routes = Routes.from_vllm(ids, num_tokens=len(tokens), start=start)
        turns.append(Rollout(tokens, len(prompt), None, routes))
        wanted[start:] = ids.tolist()
    assert stitch(turns).routes.expert_ids[:-1].tolist() == wanted


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([], "no turns"),
        ([WHOLE, FIRST], "oldest first"),
        ([rollout_of(constant(2, [0, 1])), WHOLE], "one engine and model"),
    ],
)
def test_turns_that_do_not_belong_together(turns, message):
    with pytest.raises(MoeExtError, match=message):
        stitch(turns)


def test_cutting_a_rollouts_tokens_alone_names_it():
    with pytest.raises(MoeExtError, match=r"multi_turn.jsonl record 1 .*call truncate"):
        replace(FIRST, token_ids=FIRST.token_ids[:-2], logprobs=FIRST.logprobs[:-2])


def test_rollouts_pickle():
    assert content(pickle.loads(pickle.dumps(SECOND))) == content(SECOND)
