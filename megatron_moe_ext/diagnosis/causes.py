"""Tests of the usual reasons why an engine's routes disagree with the trainer's.

Most undo one fault and ask whether that brings back the router's own top-k.

Shapes: R router rows (all tokens but the last), C layer rows of the engine, M MoE layers, K top-k.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_moe_ext.diagnosis.agreement import (
    PROMPT_MARGIN,
    PROOF,
    against_sound,
    bar,
    foreign_line,
    repeats,
    surprise,
)
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.rollouts.routes import has_route, spans

# The causes that put routes where they do not belong.
MISPLACED = ("token_shift", "layer_shift", "physical_ids", "frozen_rows", "stale_block")
RESET_CACHE = (
    "The prefix cache served routes of older weights. Reset it after each weight update: "
    "reset_prefix_cache() in vLLM, /flush_cache in SGLang. Turns kept from before an update "
    "look the same, and are as intended."
)
CAPTURE_DECODING = (
    "The engine did not capture these tokens' routes. For generated tokens, upgrade it or run it "
    "without CUDA graphs: --enforce-eager in vLLM, --disable-cuda-graph in SGLang. For a prompt, "
    "check its prefix cache."
)
LOW = 0.5  # rounding alone leaves far more agreement than this, and misalignment far less
_SHIFTS = [sign * size for size in range(1, 9) for sign in (1, -1)]
_SAMPLED_ROWS = 8192
_FOLDS = 8
_LOOP_TOKENS = 12
_FROZEN_BAR = 20  # as -ln of a chance: a file may hold a billion tokens


@dataclass
class Case:
    """One rollout, or its rows from `start` on. `plain` is the router's own top-k.

    `engine` and `plain` hold a hash of each cell's expert set, 0 for no route.
    """

    number: int
    prompt_length: int
    columns: list[int]  # [M], each MoE layer's place among the C
    engine_ids: np.ndarray  # [R, C, K]
    plain_ids: np.ndarray  # [R, M, K]
    engine: np.ndarray  # [R, C]
    plain: np.ndarray  # [R, M]
    start: int

    @classmethod
    def of(
        cls,
        number: int,
        prompt_length: int,
        columns: list[int],
        engine: np.ndarray,
        plain: np.ndarray,
        start: int = 0,
    ) -> "Case":
        hashes = hashed(engine), hashed(plain)
        return cls(number, prompt_length, columns, engine, plain, *hashes, start)

    def in_layers(self, layers: slice) -> "Case":
        ids, plain = self.plain_ids[:, layers], self.plain[:, layers]
        return replace(self, columns=self.columns[layers], plain_ids=ids, plain=plain)

    def without_loops(self, by_chance: float) -> "Case":
        """Leave out the cells whose experts recur on both sides, far more often than `by_chance`.

        A generation that repeats a token repeats its near ties, and would count them as many.
        """
        often = max(_LOOP_TOKENS, len(self.plain) * max(0.05, 5 * by_chance))
        plain = self.plain.copy()
        for sides in zip(self.aligned.T, plain.T, strict=True):
            found = [np.unique(side, return_inverse=True, return_counts=True) for side in sides]
            sides[1][np.all([counts[place] >= often for _, place, counts in found], axis=0)] = 0
        return replace(self, plain=plain)

    @property
    def counted(self) -> np.ndarray:
        """`[R, M]`: the cells with a route on both sides."""
        return np.asarray((self.aligned != 0) & (self.plain != 0))

    @property
    def agreed(self) -> np.ndarray:
        return same(self.aligned, self.plain)

    @property
    def overlap(self) -> np.ndarray:
        """`[R, M]`, 0 where a cell is not counted."""
        common = self.engine_ids[:, self.columns, :, None] == self.plain_ids[:, :, None]
        return np.asarray(common.any(axis=3).mean(axis=2) * self.counted)

    @property
    def aligned(self) -> np.ndarray:
        return self.engine[:, self.columns]


@dataclass
class _Fit:
    """Of `cells` in a rollout, how many agree before and after a fault is undone."""

    case: Case
    cells: int
    before: int
    after: int
    span: range = field(default=range(0), kw_only=True)  # the rows that a shift moves

    @property
    def gain(self) -> int:
        return self.after - self.before

    @property
    def explains(self) -> bool:
        """Whether it removes most of a disagreement that was more than rounding."""
        return self.gain > max(0.1 * self.cells, (self.cells - self.before) / 2)


def hashed(ids: np.ndarray) -> np.ndarray:
    """One number per cell that is equal for equal sets of experts, and 0 for no route."""
    keys = np.random.default_rng(0).integers(1, 2**63, int(ids.max(initial=0)) + 1, np.uint64)
    return np.asarray(keys[ids].sum(axis=-1) * has_route(ids))


def layer_counts(cases: list[Case]) -> np.ndarray:
    """`[M, 3]`: each layer's count."""
    counts = [[cells.sum(axis=0) for cells in (c.agreed, c.counted, c.overlap)] for c in cases]
    return np.asarray(np.sum(counts, axis=0).T)


def _without_copies(cases: list[Case]) -> list[Case]:
    """Count a token once if several rollouts have it, as those of one prompt do."""
    seen: set[tuple[int, bytes]] = set()
    distinct = []
    for case in cases:
        keys = [(case.start + row, engine.tobytes()) for row, engine in enumerate(case.engine)]
        fresh = np.array([key not in seen for key in keys])
        seen.update(keys)
        distinct.append(replace(case, plain=case.plain * fresh[:, None]))
    return distinct


def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) & (a != 0))


def _proven(fits: list[_Fit], cases: list[Case]) -> bool:
    """One rollout is proof enough if it is long. Short ones count where most show the same."""
    needed = bar(sum(len(case.plain) for case in cases)) + 2 * cases[0].plain.shape[1]
    gains = [fit.gain for fit in fits]
    return max(gains, default=0) > needed or (2 * len(fits) > len(cases) and sum(gains) > needed)


def _explained(cause: str, fits: list[_Fit], change: str, remedy: str, layers: int) -> Finding[int]:
    cells = sum(fit.cells for fit in fits)
    before, after = sum(fit.before for fit in fits) / cells, sum(fit.after for fit in fits) / cells
    rise = f"from {before:.0%} to {after:.0%}"
    evidence = f"{change} raises agreement with the router's own top-k {rise}."
    # One token's layers fail together.
    stops = sum(fit.gain for fit in fits) > PROOF * layers
    numbers = [fit.case.number for fit in fits]
    return Finding(cause=cause, samples=numbers, evidence=evidence, remedy=remedy, stops=stops)


def frozen_span(ids: np.ndarray, tokens: np.ndarray) -> range | None:
    """Without weights: a run of equal rows in `ids` `[T, C, K]` that is too long for chance."""
    same_route = np.zeros(len(ids), bool)
    rows = repeats(ids, np.arange(len(ids)))
    same_route[rows] = has_route(ids[rows]).any(axis=1)
    # One token over and over may well keep its route.
    new_token = np.diff(tokens, prepend=-1) != 0
    span = max(spans(same_route), key=lambda run: new_token[run].sum(), default=range(0))
    inside = int(new_token[span].sum())
    usual = ((same_route & new_token).sum() - inside + 1) / (new_token.sum() - inside + 2)
    return span if inside >= 6 and -inside * math.log(usual) > _FROZEN_BAR else None


def frozen_rows(cases: list[Case]) -> list[Finding[int]]:
    """Rows that repeat the one before them, where the router's own top-k moves on."""
    fits, tokens = [], 0
    for case in cases:
        agreed, counted = case.agreed, case.counted
        rows = repeats(case.engine_ids, np.arange(len(counted)))
        fit = _Fit(case, int(counted[rows].sum()), int(agreed[rows].sum()), 0)
        if fit.before < LOW * fit.cells and 3 * (fit.cells - fit.before) > (counted ^ agreed).sum():
            fits.append(fit)
            tokens += counted[rows].any(axis=1).sum()
    share = sum(fit.before for fit in fits) / max(sum(fit.cells for fit in fits), 1)
    if surprise(1 - share, LOW / 2, tokens) < bar(len(cases)) + len(fits):
        return []
    evidence = (
        f"{tokens} tokens repeat the route of the token before them in every layer, and agree "
        f"with the router's own top-k in {share:.0%} of decisions."
    )
    numbers = [fit.case.number for fit in fits]
    return [
        Finding(cause="frozen_rows", samples=numbers, evidence=evidence, remedy=CAPTURE_DECODING)
    ]


def token_shift(cases: list[Case]) -> list[Finding[int]]:
    """Rows that belong to a nearby token, in a whole rollout or in a span such as one turn."""
    by_shift = defaultdict(list)
    for case in cases:
        fits = {shift: _shifted(case, shift) for shift in _SHIFTS if abs(shift) < len(case.plain)}
        shift = max(fits, key=lambda shift: fits[shift].gain, default=0)
        if shift and fits[shift].explains:
            by_shift[shift].append(fits[shift])
    findings = []
    for shift, group in by_shift.items():
        # A short span can fit by chance, so it has to be proof by itself.
        group = [f for f in group if 2 * f.cells > f.case.counted.sum() or _proven([f], cases)]
        if _proven(group, cases):
            change = f"Moving the rows {abs(shift)} token{'s' * (abs(shift) > 1)} "
            change += "later" if shift > 0 else "earlier"
            first = group[0]
            if len(first.span) < 0.9 * len(first.case.plain) - 2 * abs(shift):
                start, end = (first.case.start + first.span[i] for i in (0, -1))
                change += f", at positions {start} to {end} in the first of these samples,"
            remedy = (
                "Row i must hold the experts used when token i was the input. Look for a BOS "
                "token on one side only, a filler row in front, turns joined by length, or left "
                "padding that needs a token_index."
            )
            findings.append(
                _explained("token_shift", group, change, remedy, first.case.plain.shape[1])
            )
    return findings


def _shifted(case: Case, shift: int) -> _Fit:
    """The span that gains most if row i is given to token i + `shift`."""
    engine, first = case.aligned, max(shift, 0)
    rows = slice(first, len(engine) + min(shift, 0))
    moved = engine[rows.start - shift : rows.stop - shift]
    counted = (moved != 0) & (case.plain[rows] != 0)
    before = (same(engine[rows], case.plain[rows]) & counted).sum(axis=1)
    after = same(moved, case.plain[rows]).sum(axis=1)
    span = _best_span(after - before)
    cells, old, new = (int(values[span].sum()) for values in (counted, before, after))
    return _Fit(case, cells, old, new, span=range(first + span.start, first + span.stop))


def _best_span(gains: np.ndarray) -> slice:
    """The run of `gains` with the highest sum."""
    total = np.concatenate([[0], np.cumsum(gains)])
    stop = int((total - np.minimum.accumulate(total)).argmax())
    return slice(int(total[: stop + 1].argmin()), stop)


def _sample(case: Case, among: int) -> slice:
    return slice(0, None, math.ceil(len(case.plain) / max(16, _SAMPLED_ROWS // among)))


def layer_shift(cases: list[Case], layers: tuple[int, ...]) -> list[Finding[int]]:
    """Layers whose routes are in another row, by a shift or any other reordering."""
    by_width = defaultdict(list)
    for case in cases:
        if (case.agreed.sum(axis=0) < LOW * (case.plain != 0).sum(axis=0)).any():
            by_width[case.engine.shape[1]].append(case)
    findings = []
    for suspects in by_width.values():
        engine = np.concatenate([case.engine[_sample(case, len(suspects))] for case in suspects])
        plain = np.concatenate([case.plain[_sample(case, len(suspects))] for case in suspects])
        rates = np.stack([same(engine, layer[:, None]).sum(axis=0) for layer in plain.T])  # [M, C]
        rates = rates / np.maximum(np.count_nonzero(plain, axis=0), 1)[:, None]
        columns, best = np.array(suspects[0].columns), rates.argmax(axis=1)
        moved = np.flatnonzero(rates.max(axis=1) > rates[np.arange(len(best)), columns] + 0.2)
        fits = []
        for case in suspects:
            engine, plain = case.engine[:, best[moved]], case.plain[:, moved]
            masks = (engine != 0) & (plain != 0), case.agreed[:, moved], same(engine, plain)
            fits.append(_Fit(case, *(int(mask.sum()) for mask in masks)))
        if _proven(fits := [fit for fit in fits if fit.explains], cases):
            moves = [f"layer {layers[m]} from row {best[m]} instead of {columns[m]}" for m in moved]
            change = f"Taking {', '.join(moves[:3])}{' and so on' * (len(moves) > 3)}"
            remedy = (
                "Pass one row per layer, dense ones included, or one per MoE layer, in the "
                "model's order. vLLM 0.21 puts the MoE layers first: drop its empty last rows."
            )
            findings.append(_explained("layer_shift", fits, change, remedy, len(moved)))
    return findings


def physical_ids(cases: list[Case], num_experts: int) -> list[Finding[int]]:
    """Ids that are a fixed renaming of the experts in each layer."""
    cases = _without_copies(cases)  # or the table would learn each token from its copies
    low = [case for case in cases if case.agreed.sum() < LOW * case.counted.sum()]
    # A placement that moved few experts leaves no rollout low, so try them all as well.
    for suspects in (cases, low) if 0 < len(low) < len(cases) else (cases,):
        fits = [fit for fit in _renamed(suspects, num_experts) if fit.explains]
        if _proven(fits, cases):
            change = "Renaming the ids, with one table per layer learned from other tokens,"
            remedy = (
                "The engine returned physical slots, as vLLM 0.14 and 0.21 and SGLang 0.5.7 do "
                "under EPLB. Read the rollouts with its placement, or turn EPLB off."
            )
            return [_explained("physical_ids", fits, change, remedy, cases[0].plain.shape[1])]
    return []


def _renamed(cases: list[Case], experts: int) -> list[_Fit]:
    """Each token is judged by a table learned without it: a table can memorise a few tokens."""
    picks = [(case, _sample(case, len(cases))) for case in cases]
    slots = np.concatenate([c.engine_ids[rows][:, c.columns] for c, rows in picks]).astype(np.int64)
    plain = np.sort(np.concatenate([c.plain_ids[rows] for c, rows in picks]))
    counted = np.concatenate([case.counted[rows] for case, rows in picks])
    before = (np.sort(slots) == plain).all(axis=2) & counted
    after = np.zeros_like(before)
    for layer in range(plain.shape[1] if before.sum() < 0.9 * counted.sum() else 0):
        rows = np.flatnonzero(counted[:, layer])
        used, wanted, fold = slots[rows, layer], plain[rows, layer], rows % _FOLDS
        pairs = (fold[:, None, None] * experts + used[:, :, None]) * experts + wanted[:, None, :]
        seen = np.bincount(pairs.ravel(), minlength=_FOLDS * experts**2)
        seen = seen.reshape(_FOLDS, experts, experts)
        others = seen.sum(axis=0) - seen
        # Cosine similarity, or a popular expert would attract every slot.
        table = (others / np.sqrt(others.sum(axis=1, keepdims=True) + 1e-9)).argmax(axis=2)
        after[rows, layer] = (np.sort(table[fold[:, None], used]) == wanted).all(axis=1)
    ends = np.cumsum([len(case.plain[rows]) for case, rows in picks])[:-1]
    parts = zip(cases, *(np.split(mask, ends) for mask in (counted, before, after)), strict=True)
    return [_Fit(case, *(int(mask.sum()) for mask in masks)) for case, *masks in parts]


def stale_block(cases: list[Case], by_chance: float) -> list[Finding[int]]:
    """A run of tokens near chance, followed by sound ones. Wrong weights cannot give that."""
    line, blocks = foreign_line(by_chance), {}
    for case in cases:
        rows = np.flatnonzero(case.counted.any(axis=1))
        overlap = case.overlap[rows].sum(axis=1) / case.counted[rows].sum(axis=1)
        span = _best_span((line + 1) / 2 - overlap)
        block, after = overlap[span], overlap[span.stop :]
        if len(block) and len(after) >= 4 and block.mean() < line:
            # There are about so many runs to pick from.
            evidence = against_sound(block.mean(), by_chance, len(block)) - math.log(len(rows) ** 2)
            if evidence > 0 and after.mean() > (line + 1) / 2:
                blocks[case.number] = evidence, case.start + rows[span], block.mean(), after.mean()
    if (total := sum(evidence for evidence, *_ in blocks.values())) < bar(len(cases)):
        return []
    _, positions, inside, outside = next(iter(blocks.values()))
    summary = (
        f"In the first of these, tokens {positions[0]} to {positions[-1]} share {inside:.0%} of "
        f"their experts with the router's own top-k, and the tokens after them {outside:.0%}."
    )
    remedy = (
        "These rows hold another request's routes, as from a block of the prefix cache that was "
        "used again. Upgrade the engine, or turn its prefix cache off."
    )
    numbers, stops = list(blocks), bool(total > PROOF)
    return [
        Finding(cause="stale_block", samples=numbers, evidence=summary, remedy=remedy, stops=stops)
    ]


def stale_prefix(cases: list[Case]) -> list[Finding[int]]:
    """Leading prompt tokens that disagree much more than the tokens after them."""
    split = {}
    for case in cases:
        counted = case.counted.sum(axis=1)
        rows = np.flatnonzero(counted)
        rates = 1 - case.agreed.sum(axis=1)[rows] / counted[rows]
        # The last prompt token is always computed afresh.
        cached = int(np.searchsorted(rows, case.prompt_length - 1))
        if 0 < cached < len(rows):
            split[case.number] = rates[:cached], rates[cached:]
    usual = max(float(np.median([fresh.mean() for _, fresh in split.values()] or [1])), 0.02)
    if usual >= LOW:
        return []
    least = max(usual + PROMPT_MARGIN, 2 * usual)
    prompts = np.concatenate([prompt for prompt, _ in split.values()])
    widespread = prompts.mean() > least and surprise(prompts.mean(), usual, len(prompts)) > bar(1)
    stale = {}
    for number, (prompt, fresh) in split.items():
        lengths = np.arange(1, len(prompt) + 1)
        means = np.cumsum(prompt) / lengths
        evidence = surprise(means, usual, lengths) * (means > least)
        cut = int(evidence.argmax()) + 1
        rest = np.concatenate([prompt[cut:], fresh])
        recovers = rest.mean() < (means[cut - 1] + usual) / 2
        if recovers and evidence[cut - 1] > (0 if widespread else bar(len(prompts))):
            stale[number] = prompt[:cut], rest
    if not stale:
        return []
    heads, rests = zip(*stale.values(), strict=True)
    summary = (
        f"Up to {max(map(len, heads))} leading prompt tokens agree with the router's own top-k in "
        f"{1 - np.concatenate(heads).mean():.0%} of decisions, and the tokens after them in "
        f"{1 - np.concatenate(rests).mean():.0%}."
    )
    return [
        Finding(cause="stale_prefix", samples=list(stale), evidence=summary, remedy=RESET_CACHE)
    ]
