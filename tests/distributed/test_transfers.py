"""When replicas are sent, how long they are kept, and how much memory they take."""

import ast
import weakref
from contextlib import contextmanager

from tests.support import adapters, checks, layouts, models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import megatron_moe_ext as ext
from megatron_moe_ext.stats.health import balancing_text
from tests.support.models import Setup

QUIET = training.UNCHECKED | {"spare_experts_per_rank": 1}
TOKENS = QUIET | {"balance_for": "tokens"}
# Sending a test expert then takes as long as 20 tokens: too long for one micro-batch of them.
SLOW = {"near_link_mb_s": 100, "far_link_mb_s": 100, "expert_gflops": 1}
EXPERT_BYTES = 3 * 32 * 16 * 4


@layouts.parametrize(
    {
        "ep2": Setup(ep=2, batch_size=1),
        "both-overlaps": Setup(ep=2, dp=2, batch_size=1, ddp=layouts.OVERLAP, run=layouts.FULL),
        "vpp-both-overlaps": Setup(pp=2, vpp=2, ep=2, batch_size=1, ddp=layouts.OVERLAP),
        "overlap-schedule": Setup(ep=2, batch_size=1, overlap=True),
        "lora": Setup(ep=2, batch_size=1, change=adapters.per_expert),
    }
)
def test_three_optimizer_steps_with_kept_replicas(setup):
    config = SLOW | {"near_link_mb_s": 200 if setup.dp > 1 else 100}
    [metrics, *_] = ranks.run(
        setup.world, checks.balancing_changes_nothing, setup, 1, True, 1e-5, config
    )
    checks.assert_balanced(metrics)
    assert metrics["moe/balancing_predicted_saving"] > 0


@pytest.mark.slow
@layouts.parametrize(
    {
        "no-recompute": Setup(pp=2, ep=2, model=layouts.DEEP | {"moe_ffn_hidden_size": 360}),
        "recompute": Setup(
            ep=2,
            model=layouts.DEEP | {"moe_ffn_hidden_size": 360},
            run=layouts.FULL | {"recompute_num_layers": 4},
        ),
        "overlap-schedule": Setup(
            ep=2, overlap=True, model=layouts.DEEP | {"moe_ffn_hidden_size": 360}
        ),
    }
)
def test_three_optimizer_steps_with_no_room_to_keep_any(setup):
    config = {"balance_for": "tokens", "replica_memory_mb": 1}
    [metrics, *_] = ranks.run(
        setup.world, checks.balancing_changes_nothing, setup, 1, True, 1e-5, config
    )
    checks.assert_balanced(metrics)


def hot_batches(setup, count=4):
    """Every token takes the first rank's first two experts."""
    ids = np.tile([0, 1], (16, setup.settings["num_layers"], 1))
    samples = [training.Sample(np.arange(16) + n, ids) for n in range(count)]
    return [training.micro_batch([sample], setup) for sample in samples]


def start(setup, config):
    ext.apply_patches(config)
    model = models.with_ddp(models.build(setup), setup)
    return model, ext.attach(model), hot_batches(setup)


@contextmanager
def watching_the_wire(events):
    """Notes each start of a transfer of experts with its bytes, and each wait for one."""
    exchange = dist.all_to_all_single

    class Work:
        def __init__(self, work):
            self.work, self.number = work, sum(event[0] == "start" for event in events)

        def wait(self):
            events.append(("wait", self.number))
            self.work.wait()

    def watched(incoming, outgoing, *args, **kwargs):
        work = exchange(incoming, outgoing, *args, **kwargs)
        if outgoing.dtype != torch.uint8:
            return work
        assert args[2] is not parallel_state.get_expert_model_parallel_group()  # the dispatcher's
        events.append(("start", outgoing.nbytes))
        return Work(work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", watched)
        yield


def freeze_the_experts(model):
    for layer in model.decoder.layers[1:]:
        layer.mlp.experts.requires_grad_(False)


@pytest.mark.parametrize(
    ("setup", "forward_only", "trips"),
    [
        (Setup(ep=2), False, 2),
        (Setup(ep=2, run=layouts.FULL, ddp=layouts.OVERLAP), False, 2),
        (Setup(ep=2, change=freeze_the_experts), False, 1),
        (Setup(ep=2), True, 1),
    ],
    ids=["plain", "recompute", "frozen", "scoring"],
)
def test_a_kept_replica_travels_once_and_so_does_its_gradient(setup, forward_only, trips):
    def rank():
        model, moe, batches = start(setup, QUIET | SLOW)
        with watching_the_wire(events := []), moe.step([b.routes for b in batches]) as report:
            training.forward_backward(model, batches, training.replaying(moe), forward_only)
        assert report.metrics()["moe/rank_imbalance"] == 1
        return sum(size for kind, size in events if kind == "start"), report.metrics()

    (first, metrics), (second, _) = ranks.run(2, rank)
    assert first + second == metrics["moe/balancing_bytes_sent"] == 3 * trips * EXPERT_BYTES


def test_what_a_kept_slot_holds_is_not_sent_again_for_another_plan():
    def rank():
        setup = Setup(ep=2)
        model, moe, _ = start(setup, TOKENS | {"spare_experts_per_rank": 2})
        spread = np.tile([[[0, 1]], [[0, 1]], [[0, 2]], [[3, 2]]], (4, 4, 1))
        first = np.tile([[[0, 1]], [[0, 4]]], (8, 4, 1))
        batches = [
            training.micro_batch([training.Sample(np.arange(16), ids)], setup)
            for ids in (first, spread)
        ]
        with moe.step() as report:
            training.forward_backward(model, batches, training.replaying(moe), forward_only=True)
        found = {
            "loss": torch.tensor(training.forward_backward(model, batches, training.replaying(moe)))
        }
        found |= training.gradients(model, setup)
        moe.detach()
        routing = training.replaying(ext.attach(model, spare_experts_per_rank=0))
        wanted = {"loss": torch.tensor(training.forward_backward(model, batches, routing))}
        training.assert_close(found, wanted | training.gradients(model, setup))
        return report.metrics()["moe/balancing_bytes_sent"]

    # Expert 0 for the first micro-batch, then experts 0 and 1.
    assert ranks.run(2, rank) == [3 * 2 * EXPERT_BYTES] * 2


def replay_as_a_graph(model):
    """Megatron then calls another method in place of `forward`."""
    for layer in model.decoder.layers:
        layer._should_call_te_cudagraph = lambda *_, **__: True
        layer.cuda_graphs = layer.te_cuda_graphs = ["captured"]
        layer._te_cuda_graph_replay = layer.forward


def test_a_transfer_that_leaves_late_is_not_priced_as_hidden():
    def bytes_sent(graphs):
        model, moe, batches = start(Setup(ep=2), QUIET | SLOW | {"near_link_mb_s": 10})
        prices = moe._balancer._prices  # a CPU hides nothing, so give it a GPU's window
        prices.update({layer: (costs, 10.0) for layer, (costs, _) in prices.items()})
        for layer in model[0].module.decoder.layers if graphs else ():
            layer.cudagraph_manager = lambda at, args, kw: type(at).forward(at, *args, **kw)
            layer._should_call_local_cudagraph = lambda *_, **__: True
        for _ in range(2):
            training.forward_backward(model, batches[:1], training.replaying(moe))
        return moe.last_report.metrics()["moe/balancing_bytes_sent"]

    assert ranks.run(2, lambda: [bytes_sent(False), bytes_sent(True)])[0] == [6 * EXPERT_BYTES, 0]


@layouts.parametrize(
    {
        "gpt": Setup(ep=2),
        "hybrid-model": Setup(ep=2, hybrid=True),
        "cuda-graphs": Setup(ep=2, change=replay_as_a_graph),
    }
)
def test_transfers_are_under_way_while_attention_runs(setup):
    def rank():
        model, moe, batches = start(setup, TOKENS)
        events = []
        for module in model[0].modules():
            if type(module).__name__ == "SelfAttention":
                module.linear_proj.register_forward_hook(lambda *_: events.append(("forward", 0)))
                module.linear_proj.register_full_backward_hook(
                    lambda *_: events.append(("backward", 0))
                )
        with watching_the_wire(events):
            training.forward_backward(model, batches[:1], training.replaying(moe))
        starts = [place for place, (kind, _) in enumerate(events) if kind == "start"]
        spans = [events[at : events.index(("wait", n + 1))] for n, at in enumerate(starts)]
        return [[kind for kind, _ in span if kind.endswith("ward")][:1] for span in spans]

    assert ranks.run(2, rank) == [[["forward"]] * 3 + [["backward"]] * 3] * 2


def load_a_checkpoint(model):
    state = model.state_dict()
    model.load_state_dict(
        {k: v * 0.9 if ".experts." in k and v is not None else v for k, v in state.items()}
    )


def write_through_data(model):
    for layer in model.decoder.layers[1:]:
        layer.mlp.experts.local_experts[0].linear_fc2.weight.data[3, 5] += 1


@pytest.mark.parametrize("when", ["between-schedules", "between-micro-batches"])
@pytest.mark.parametrize("write", [load_a_checkpoint, write_through_data])
def test_a_replica_is_never_stale(write, when):
    def gradients(spares):
        setup = Setup(ep=2)
        model, moe, batches = start(setup, TOKENS | {"spare_experts_per_rank": spares})

        def routing(batch, chunk):
            if when == "between-micro-batches" and batch is batches[2]:
                write(chunk.module)
            return moe.replay(batch.routes)

        with moe.step():
            if when == "between-schedules":
                training.forward_backward(model, batches, routing)
                write(model[0].module)
            training.forward_backward(model, batches, routing)
        return training.gradients(model, setup)

    def rank():
        if (write, when) == (write_through_data, "between-micro-batches"):
            with pytest.raises(ext.MoeExtError, match=r"written through \.data"):
                gradients(1)
        else:
            training.assert_close(gradients(1), gradients(0))

    ranks.run(2, rank)


@pytest.mark.parametrize(
    "path", ["for-the-input-only", "for-one-expert", "after-the-schedule", "forward-only"]
)
def test_a_backward_that_the_schedule_does_not_know_of(path):
    def gradients(spares):
        setup = Setup(ep=2)
        model, moe, batches = start(setup, TOKENS | {"spare_experts_per_rank": spares})
        # Expert 1 is the hottest, so it gets the replica.
        batches[0].routes = [ext.Routes(np.tile([[[1, 0]], [[1, 2]]], (8, 4, 1)))]
        extra, asked = [], {}

        def routing(batch, chunk):
            hidden = torch.ones(16, 1, 32).cumsum(0).cos().requires_grad_()
            with torch.enable_grad(), moe.replay(batch.routes):
                extra.append(chunk(**batch.inputs, decoder_input=hidden).sum())
            if path == "for-the-input-only":
                torch.autograd.grad(extra.pop(), hidden)
            if path == "for-one-expert":
                weight = (
                    chunk.module.decoder.layers[1].mlp.experts.local_experts[1].linear_fc1.weight
                )
                asked[str(len(asked))] = torch.autograd.grad(extra.pop(), weight)[0]
            return moe.replay(batch.routes)

        training.forward_backward(model, batches[:2], routing, path == "forward-only")
        for loss in extra:
            loss.backward()
        return asked | training.gradients(model, setup)

    ranks.run(2, lambda: training.assert_close(gradients(1), gradients(0)))


def test_wrong_announcements_cost_balance_only():
    def rank():
        setup, found = Setup(ep=2), []
        for spares in (1, 0):
            model, moe, batches = start(setup, QUIET | SLOW | {"spare_experts_per_rank": spares})
            other = [ext.Routes(np.tile([6, 7], (9, 4, 1)))]
            with moe.step(
                [other, other, [ext.Routes(np.zeros((5, 9, 3), int))]] if dist.get_rank() else None
            ):
                training.forward_backward(model, batches, training.replaying(moe))
            found.append(training.gradients(model, setup))
        training.assert_close(*found)

    ranks.run(2, rank)


@pytest.mark.parametrize(("spares", "said"), [(1, "was on, and found none"), (0, "was off.")])
def test_nothing_is_sent_where_it_cannot_pay_and_the_log_says_why(spares, said, tmp_path):
    def rank():
        config = dict(near_link_mb_s=1, replica_memory_mb=7, run_log_path=tmp_path)
        config["spare_experts_per_rank"] = spares
        model, moe, batches = start(Setup(ep=2), QUIET | SLOW | config)
        with moe.step([batch.routes for batch in batches]) as report:
            training.forward_backward(model, batches, training.replaying(moe))
        return report.metrics()

    [metrics, _] = ranks.run(2, rank)
    assert metrics["moe/balancing_bytes_sent"] == metrics["moe/balancing_predicted_saving"] == 0
    log = ext.read_statistics(tmp_path)
    assert said in balancing_text(log)
    assert log.job == {"topk": 2, "pp_size": 1, "replica_memory_mb": 7}


@pytest.mark.parametrize("deterministic", [False, True])
def test_speeds_are_logged_in_a_form_that_pins_them(deterministic, caplog):
    def rank():
        setup = Setup(ep=4, run={"deterministic_mode": deterministic})

        def logged(config):
            caplog.clear()
            with caplog.at_level("INFO", "megatron_moe_ext"):
                start(setup, QUIET | {"ranks_per_node": 2} | config)
            lines = [line for line in caplog.messages if "config: " in line]
            shared = [ast.literal_eval(line.split("config: ")[1]) for line in lines] or [None]
            dist.broadcast_object_list(shared)
            return shared[0]

        speeds = logged({})
        assert logged(speeds) == speeds
        return speeds

    [speeds, *_] = ranks.run(4, rank)
    assumed = {"near_link_mb_s": 300_000, "far_link_mb_s": 45_000, "expert_gflops": 600_000}
    assert all((speeds[key] == assumed[key]) == deterministic for key in assumed)


class Memory(torch.utils._python_dispatch.TorchDispatchMode):
    """The most bytes at one time in new storages that could hold an expert's smaller matrix."""

    def __init__(self, least):
        super().__init__()
        self.least, self.live, self.peak = least, weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            storage = result.untyped_storage()
            fresh = all(
                not isinstance(a, torch.Tensor) or a.untyped_storage() is not storage for a in args
            )
            if fresh and storage.nbytes() >= self.least:
                self.live.add(storage)
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("recompute", [{}, layouts.FULL], ids=["", "recompute"])
@pytest.mark.slow
def test_extra_memory_does_not_grow_with_layers(recompute):
    def peak(layers, spares):
        shape = dict(num_layers=layers, moe_layer_freq=[1] * layers, hidden_size=256)
        setup = Setup(ep=2, model=shape | {"moe_ffn_hidden_size": 256}, run=recompute)
        config = {"spare_experts_per_rank": spares, "replica_memory_mb": 6}
        model, moe, batches = start(setup, TOKENS | config)
        with Memory(256 * 256 * 4) as memory:
            training.forward_backward(model, batches[:2], training.replaying(moe))
        assert moe.last_report.metrics()["moe/rank_imbalance"] == 2 - spares
        return memory.peak

    def rank():
        return [peak(layers, 1) - peak(layers, 0) for layers in (4, 16)]

    for few, many in ranks.run(2, rank):
        assert 0 < few == many <= 6e6


def test_a_job_without_gloo_groups_plans_through_its_own_backend():
    def rank():
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=2, create_gloo_process_groups=False
        )
        models.tensor_parallel.model_parallel_cuda_manual_seed(0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "get_backend", lambda group=None: "nccl")
            patch.delattr(dist, "new_subgroups_by_enumeration")
            model, moe, batches = start(Setup(ep=2), TOKENS)
        training.forward_backward(model, batches, training.replaying(moe))
        return moe.last_report.metrics()["moe/rank_imbalance"]

    assert ranks.run(2, rank) == [1, 1]
