"""For `vllm serve --worker-cls cpu_worker.Worker` on a CPU. A GPU needs nothing of the kind.

vLLM 0.30's CPU back end packs the experts' weights for its kernel at start-up, but not after a
reload. It then computes rubbish, with no error.
"""

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def reload_weights(self, *args, **kwargs):
        super().reload_weights(*args, **kwargs)
        for layer in self.get_model().modules():
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            if kernel is not None and hasattr(layer, "w13_weight"):
                kernel.fused_experts.process_weights_after_loading(layer)
