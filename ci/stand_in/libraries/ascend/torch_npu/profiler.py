"""torch_npu.profiler, over torch's own."""

import torch


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
    if not isinstance(dir_name, str):
        raise TypeError("dir_name is a str.")
    return torch.profiler.tensorboard_trace_handler(dir_name, f"{worker_name}_ascend_pt")


def profile(*, on_trace_ready=None):
    activities = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=activities, on_trace_ready=on_trace_ready)
