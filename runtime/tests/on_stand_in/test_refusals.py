"""Each fault that hardware refuses is planted beside its sound form, and must be caught."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from galley.platform.kernels.segments import Segments
from galley.trainer.offloading import Offloader
from strict_device.state import Refused

CPU = torch.device("cpu")


class AddsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device):
        ctx.device = device
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + torch.ones(3, device=ctx.device), None


class GradientOn(AddsInBackward):
    @staticmethod
    def backward(ctx, grad):
        return torch.ones(3, device=ctx.device), None


def saved_and_loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def in_inference_mode(x, other):
    with torch.inference_mode():
        return torch.nn.functional.linear(x, torch.ones(2, 3, device=other))


def in_a_thread(x, other):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x + torch.ones(3, device=other)).result()


def in_recomputation(x, other):
    places = iter([x.device, other])
    layer = lambda x: (x * torch.ones(3, device=next(places))).exp()  # noqa: E731
    checkpoint(layer, x.requires_grad_(), use_reentrant=False).sum().backward()


MIXED = {
    "arithmetic": lambda x, other: x + torch.ones(3, device=other),
    "in place": lambda x, other: torch.zeros((), device=other).add_(x.sum()),
    "index_select": lambda x, other: x.index_select(0, torch.tensor([1], device=other)),
    "indexing": lambda x, other: torch.ones(3, device=other)[x.long()],
    "stacked scalars": lambda x, other: torch.stack([x.sum(), torch.ones((), device=other)]),
    "a view": lambda x, other: x[1:] * torch.ones(3).to(other)[1:],
    "made in C++": lambda x, other: x + pad_sequence([torch.ones(3, device=other)])[:, 0],
    "a module": lambda x, other: torch.nn.Linear(3, 3).to(other)(x),
    "backward": lambda x, other: AddsInBackward.apply(x.requires_grad_(), other).sum().backward(),
    "a gradient": lambda x, other: GradientOn.apply(x.requires_grad_(), other).sum().backward(),
    "given to backward": lambda x, other: x.requires_grad_().backward(torch.ones(3, device=other)),
    "assigned to grad": lambda x, other: setattr(x, "grad", torch.ones(3, device=other)),
    "a deep copy": lambda x, other: x + copy.deepcopy(torch.ones(3, device=other)),
    "loaded": lambda x, other: x + saved_and_loaded(torch.ones(3, device=other)),
    "map_location": lambda x, other: x + saved_and_loaded(x, map_location=other),
    "recomputation": in_recomputation,
    "inference mode": in_inference_mode,
    "a thread": in_a_thread,
    "unpickled": lambda x, other: x + pickle.loads(pickle.dumps(torch.ones(3, device=other))),
}


@pytest.mark.parametrize("case", MIXED)
@pytest.mark.parametrize("other", ["the host", "another device"])
def test_mixed_devices(device, case, other):
    MIXED[case](torch.ones(3, device=device), device)
    elsewhere = CPU if other == "the host" else torch.device(device.type, 1)
    with pytest.raises(Refused, match="same device"):
        MIXED[case](torch.ones(3, device=device), elsewhere)


def test_host_scalars_and_host_indices_are_taken_as_on_hardware(device):
    x = torch.arange(3.0, device=device) * torch.tensor(2.0)
    assert (x.device, x[torch.tensor([2])].tolist()) == (device, [4.0])


def test_a_generator_draws_on_its_own_device_only(device):
    own = torch.Generator(device).manual_seed(0)
    weights = torch.rand(3, device=device, generator=own)
    assert torch.multinomial(weights, 1, generator=own).device == device
    with pytest.raises(Refused, match="same device"):
        torch.multinomial(weights, 1, generator=torch.Generator())
    with pytest.raises(Refused, match="same device"):
        torch.rand(3, generator=own)


def test_numpy_needs_the_host(device):
    x = torch.ones(3, device=device)
    assert x.cpu().numpy().sum() == 3
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_the_other_vendor_and_a_seventeenth_device_are_absent(device):
    with pytest.raises(Refused, match="no device 16"):
        torch.ones(1, device=torch.device(device.type, 16))
    with pytest.raises(Refused, match="no xpu device"):
        torch.ones(1, device="xpu")


@pytest.fixture
def group(platform, device):
    dist.init_process_group(
        platform.collective_backend, store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "collective",
    [
        dist.all_reduce,
        lambda x: dist.broadcast(x, 0),
        lambda x: dist.all_gather_into_tensor(torch.empty_like(x), x),
        lambda x: dist.reduce_scatter_tensor(torch.empty_like(x), x),
        lambda x: dist.all_to_all_single(torch.empty_like(x), x),
        lambda x: dist.all_reduce(x, group=dist.new_group([0])),
        lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1,
    ],
    ids=[
        "all_reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "a subgroup",
        "functional",
    ],
)
def test_a_host_tensor_in_a_collective(group, device, waits, collective):
    collective(torch.ones(4, device=device))
    assert waits() == []
    with pytest.raises(Refused, match="got a tensor on cpu"):
        collective(torch.ones(4))


def test_a_strided_tensor_in_a_collective(group, device):
    dist.all_reduce(torch.ones(4), group=dist.new_group(backend="gloo"))
    with pytest.raises(Refused, match="contiguous"):
        dist.all_reduce(torch.ones(4, 4, device=device)[:, 0])


@pytest.mark.parametrize(
    "read",
    [torch.sum, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.zero_, dist.all_reduce],
    ids=lambda read: read.__name__,
)
def test_a_read_of_offloaded_memory(group, device, read):
    whole, offloader = torch.ones(8, device=device), Offloader()
    view = whole[2:]
    offloader.offload([whole])
    with pytest.raises(Refused, match="offloaded"):
        read(view)
    offloader.onload()
    read(view)


def test_a_read_of_a_copy_that_may_not_have_arrived(device):
    on_host = torch.ones(3, device=device).to("cpu", non_blocking=True)
    with pytest.raises(Refused, match="not waited for"):
        on_host.sum()
    torch.accelerator.synchronize()
    assert on_host.sum() == 3


WAITS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "print": repr,
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "synchronize": lambda x: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("cause", WAITS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_host_wait_is_counted_once(device, waits, cause, mode):
    with mode():
        x = torch.ones(3, device=device).exp().softmax(0).ceil()
        torch.ones(3, pin_memory=True).to(device, non_blocking=True)
        assert (torch.ones(3).sum().item(), waits()) == (3, [])
        WAITS[cause](x)
    assert waits() == [cause]


@pytest.mark.gpu
@pytest.mark.parametrize("cause", WAITS)
def test_a_host_wait_while_a_graph_records(platform, device, cause):
    x = torch.ones(3, device=device)
    with pytest.raises(Refused, match="while a graph records"):
        platform.record(lambda: WAITS[cause](x))


@pytest.mark.gpu
def test_a_graph_computes_only_when_replayed_and_keeps_python_values(platform, device):
    total, factor = torch.ones(3, device=device), [2]
    replay = platform.record(lambda: total.add_(1) * factor[0])
    factor[0] = 100
    assert total.tolist() == [1, 1, 1]
    assert [replay()[0].item() for _ in range(2)] == [4, 6]
    offloader = Offloader()
    offloader.offload([total])
    offloader.onload()
    with pytest.raises(Refused, match="addresses"):
        replay()


def attend(platform, device, dtype=torch.bfloat16, width=16, bounds_on=None):
    heads = torch.ones(3, 5, 2, width, dtype=dtype, device=device)
    segments = Segments((2, 3), (None, None), bounds_on or device)
    return platform.kernel("attention", torch.bfloat16).function(*heads, segments, 1.0)


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        pytest.param({"dtype": torch.float32}, "16-bit", marks=pytest.mark.gpu),
        pytest.param({"width": 12}, "multiple of 8", marks=pytest.mark.gpu),
        pytest.param({"width": 512}, "at most 256", marks=pytest.mark.gpu),
        pytest.param({"bounds_on": CPU}, "on cpu|same device", marks=pytest.mark.gpu),
        pytest.param({"dtype": torch.float64}, "float64", marks=pytest.mark.npu),
        pytest.param({"width": 1024}, "at most 768", marks=pytest.mark.npu),
    ],
    ids=str,
)
def test_a_dtype_or_shape_that_attention_does_not_take(platform, device, fault, rule):
    assert attend(platform, device).device == device
    with pytest.raises(Refused, match=rule):
        attend(platform, device, **fault)


def test_a_fused_kernel_takes_no_host_tensor(platform, device):
    with pytest.raises(Refused, match="got a tensor on cpu"):
        attend(platform, CPU)


def test_the_delta_rule_takes_no_float32(platform, device):
    rule = platform.kernel("delta rule", torch.bfloat16).function
    heads, gates = torch.zeros(3, 4, 2, 8, device=device), torch.zeros(2, 4, 2, device=device)
    segments = Segments((4,), (None,), device)
    rule(*heads.bfloat16(), *gates, segments)
    with pytest.raises(Refused, match="16-bit"):
        rule(*heads, *gates, segments)


@pytest.mark.gpu
def test_the_grouped_product_takes_no_unaligned_rows(device):
    def product(width):
        rows = torch.ones(4, width, dtype=torch.bfloat16, device=device)
        ends = torch.tensor([1, 4], dtype=torch.int32, device=device)
        return torch.nn.functional.grouped_mm(rows, rows.new_ones(2, 8, width).mT, offs=ends)

    assert product(8).eq(8).all()
    with pytest.raises(Refused, match="16 bytes"):
        product(12)


@pytest.mark.npu
def test_cann_finds_no_device_in_a_list_that_does_not_rise(monkeypatch):
    for order, count in (("6,7,8,9", 4), ("8,9,6,7", 0)):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", order)
        assert torch.npu.device_count() == count
