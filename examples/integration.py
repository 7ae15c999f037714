"""torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/integration.py"""

import my_trainer  # stands in for your own launcher

import megatron_moe_ext as ext

ext.apply_patches(my_trainer.CONFIG)  # before the model is built; the config is optional
model, optimizer = my_trainer.build()
moe = ext.attach(model, spare_experts_per_rank=1)  # leave the argument out for replay alone

micro_batches = [[rollout] for rollout in my_trainer.rollouts()]  # a list of Samples for each
with moe.step(micro_batches) as report:
    my_trainer.forward_backward(model, micro_batches)
optimizer.step()
my_trainer.log(report.metrics())
