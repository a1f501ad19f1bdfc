"""What tests do inside workers: measuring, and planting faults."""

import gc
import multiprocessing
import os
import signal
import time

import torch
import torch.distributed as dist

from galley.trainer.loss import Loss


def tensor_bytes(worker):
    """Leaves out the buffers of bytes, which hold what has been offloaded."""
    gc.collect()
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = [t for t in gc.get_objects() if type(t) in plain and not t.is_meta]
    tensors += [t.grad for t in tensors if t.is_leaf and type(t.grad) in plain]
    storages = [t.untyped_storage() for t in tensors if t.dtype != torch.uint8]
    return sum({s.data_ptr(): s.nbytes() for s in storages if s.nbytes()}.values())


def fill_replica_with_nan(worker):
    for parameter in worker.objects["sampler_model"].model.parameters():
        parameter.detach().fill_(torch.nan)


def misscale_the_loss(worker):
    from galley.trainer.shard import Shard

    loss = Shard.loss
    Shard.loss = lambda *args: loss(*args) * 0.999


def misplace_a_shard(worker):
    """Both directions use the wrong order, so a round trip of the weights would not show it."""
    from galley.trainer.megatron.fusions import Fusion

    Fusion._order = lambda self, sizes, ranks: torch.arange(sum(sizes))


def die_on_rank_1(worker):
    if worker.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def raise_on_rank_1(worker):
    if worker.rank == 1:
        raise ZeroDivisionError("planted")
    dist.barrier()


def process_id(worker):
    return os.getpid()


def stall_on_rank_1(worker):
    if worker.rank == 1:
        time.sleep(600)


def home(worker):
    return os.environ["HOME"]


def variables(worker):
    return dict(os.environ)


def withhold_a_tensor(worker):
    backend = worker.objects["policy"]
    stream = backend.weights
    backend.weights = lambda masters: (
        item for item in stream(masters=masters) if "1.self_attn.k_proj" not in item[0]
    )


def vllm_processes(worker):
    return [process.pid for process in multiprocessing.active_children()]


def spoil_the_norm(model):
    model.model.norm.weight.data.fill_(7)


def vllm_norm(worker):
    return worker.objects["sampler"]._llm.apply_model(lambda m: float(m.model.norm.weight[0]))


def vllm_settings(worker):
    config = worker.objects["sampler"]._llm.llm_engine.vllm_config
    return config.cache_config.gpu_memory_utilization, config.scheduler_config.max_num_seqs


def allocate_too_much(worker):
    torch.empty(2**60, dtype=torch.uint8)


class InfiniteGradient(Loss):
    def __call__(self, scores):
        return {"loss": (scores.outputs - scores.outputs.detach()).sqrt().sum()}


class InfiniteLoss(Loss):
    def __call__(self, scores):
        return {"loss": scores.outputs.sum() + torch.inf}


def ignore(payload, worker):
    return len(payload)
