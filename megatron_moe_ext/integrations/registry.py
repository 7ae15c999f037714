"""The trainers that have an integration, each by the name of its module in this package.

`moe-ext run` reads this file in processes that may lack the plugin, so it imports nothing.
"""

_SLIME_REMEDIES = {
    "R3": "--use-rollout-routing-replay needs a rollout function that sets "
    "Sample.rollout_routed_experts.",
    "R2": "--use-routing-replay needs the scoring pass, which --use-rollout-logprobs skips.",
}

# `imported_as` is the import that tells of the trainer. `remedies` say, by mode and in the
# trainer's own flags, what to do when a batch has no routes.
TRAINERS: "dict[str, dict]" = {
    "verl": dict(
        name="verl",
        imported_as="verl",
        written_for="0.9.1",
        remedies={
            "R3": "Set actor_rollout_ref.rollout.enable_rollout_routing_replay=True.",
            "R2": "Let compute_log_prob run first: turn off "
            "algorithm.rollout_correction.bypass_mode.",
        },
    ),
    "swift": dict(
        name="ms-swift",
        imported_as="swift.megatron",
        written_for="4.6.0",
        remedies={
            "R3": "--router_replay_mode R3 needs a vLLM with enable_return_routed_experts.",
            "R2": "--router_replay_mode R2 needs the scoring pass of ms-swift's own GRPO trainer.",
        },
    ),
    "slime": dict(
        name="slime",
        imported_as="slime",
        written_for="at commit 624b824a8",
        remedies=_SLIME_REMEDIES,
    ),
    "miles": dict(
        name="miles",
        imported_as="miles",
        written_for="at commit 31f1ca961",
        remedies=_SLIME_REMEDIES,
    ),
    "nemo_rl": dict(
        name="NeMo-RL",
        imported_as="nemo_rl",
        written_for="at commit 7ea279abf",
        remedies={"R3": "policy.router_replay.enabled needs routed_experts from vLLM."},
    ),
    "megatron_lm": dict(
        name="Megatron-LM",
        imported_as="megatron.training.training",
        written_for="0.16 to 0.21",
        remedies={},
    ),
}
