"""What Galley does only on a device: kernels' callers, offload, graphs, IPC and the network."""

import math
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import galley
from galley.cluster.worker import Worker
from galley.ops.doctor.kernels import examine_kernels
from galley.ops.verify.reference import make_samples
from galley.ops.verify.scaled_down import scaled_down
from galley.packing.mixer import PackedMixer, split_qkv
from galley.platform.base import Transport
from galley.platform.kernels.convolution import final_states
from galley.platform.kernels.recurrent import DecayWeights, packed_delta_rule
from galley.platform.kernels.segments import Segments
from galley.run.inputs import open_source
from galley.sampler.base import SamplingParams
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.sampler.engine import Changes, Request
from galley.sampler.sender import Sender
from galley.trainer import offloading
from galley.trainer.fsdp.backend import FsdpBackend
from galley.trainer.offloading import Offloader
from galley.trainer.trainer import Trainer
from galley.weights.blocks import whole_boxes
from galley.weights.link import Inbox, SyncLink
from galley.weights.schedule import ExchangePlan
from strict_device import flash_attention, runtime
from strict_device.graphs import Graph
from strict_device.state import Refused
from support import engines
from support.models import start_trainer
from support.runs import train

gpu = pytest.mark.gpu


def test_the_fused_kernels_agree_with_the_portable_ones(platform):
    findings = list(examine_kernels(platform, lengths=[75]))
    assert not [finding for finding in findings if finding.verdict == "FAILED"]
    passed = {finding.subject for finding in findings if finding.verdict == "ok"}
    operations = ("attention", "convolution", "delta rule", "experts", "gated norm", "norm")
    assert passed >= {f"{operation}, bfloat16" for operation in operations}


@pytest.mark.parametrize(("keys", "values"), [(8, 24), (128, 136), (256, 16)])
@torch.no_grad()
def test_the_delta_rule_takes_heads_of_any_width(platform, device, keys, values):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(9, 2, n, generator=generator) for n in (keys, keys, values))
    heads = [(x * x.shape[-1] ** -0.5).bfloat16() for x in (query, key, value)]
    columns = [*heads, torch.full((9, 2), -0.25), torch.full((9, 2), 0.5)]
    segments = Segments((5, 4), (None, None))
    expected = packed_delta_rule(*columns, segments)
    actual = platform.delta_rule(*(x.to(device) for x in columns), replace(segments, device=device))
    torch.testing.assert_close([x.cpu() for x in actual], list(expected))


@pytest.mark.npu
@pytest.mark.parametrize(("prefix", "through_kernel"), [(5, 3 * (5 + 4)), (200, 212 + 4 * 16)])
def test_the_delta_rule_repeats_a_prefix_only_if_that_is_shorter_than_its_state(
    platform, device, monkeypatch, prefix, through_kernel
):
    from mindspeed.core.ssm.ops import flash_gated_delta_rule as library

    rule, tokens = library.packed_delta_rule, []
    monkeypatch.setattr(
        library, "packed_delta_rule", lambda q, *rest: tokens.append(q.shape[1]) or rule(q, *rest)
    )
    heads = torch.randn(3, prefix + 12, 2, 16, generator=torch.Generator().manual_seed(0)) / 4
    gates = [torch.full((prefix + 12, 2), value) for value in (-0.01, 0.5)]
    segments = Segments((prefix, 4, 4, 4), (None, 0, 0, 0))
    exact, rounded = heads.bfloat16().float().requires_grad_(), heads.bfloat16().to(device)
    expected, _ = packed_delta_rule(*exact, *gates, segments)
    on_device = (*(gate.to(device) for gate in gates), replace(segments, device=device))
    actual, _ = platform.delta_rule(*rounded.requires_grad_(), *on_device)
    assert sum(tokens) == through_kernel
    for output in (actual, expected):
        output[prefix:].float().sum().backward()
    for ours, theirs in ((actual, expected), (rounded.grad[:, :prefix], exact.grad[:, :prefix])):
        assert (ours.cpu() - theirs).abs().max() < 3e-2 * theirs.abs().max()


@gpu
def test_the_doctor_finds_a_fault_in_the_attention_of_wide_heads(platform, monkeypatch):
    attend = flash_attention._attend

    def wrong_at_256(query, *rest, **options):
        return attend(query * (2 if query.shape[-1] == 256 else 1), *rest, **options)

    monkeypatch.setattr(flash_attention, "_attend", wrong_at_256)
    first = next(examine_kernels(platform, lengths=[75]))
    assert (first.subject, first.verdict) == ("attention, bfloat16", "FAILED")


@gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_gated_delta_net_never_waits(platform, device, waits, mode):
    """The row has more levels than flash-linear-attention's own cache of indices holds."""
    with mode():
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        qkv, gates = zeros(7, 48).requires_grad_(), zeros(2, 7, 1)
        weights = {"conv_weight": zeros(48, 4), "a_log": zeros(1), "dt_bias": zeros(1)}
        mixer = PackedMixer(platform, Segments((3, 1, 1, 1, 1), (None, 0, 1, 2, 3), device))
        for _ in range(2):
            output = mixer.gated_delta_net(0, qkv, *gates, **weights, key_dim=16, value_dim=16)
            output = mixer.gated_norm(output, output, zeros(16), 1e-6)
            if output.requires_grad:
                output.sum().backward()
            assert not waits()


@gpu
@torch.inference_mode()
def test_a_graph_of_the_triton_decode_step_goes_on_from_prefill(platform, device, waits):
    generator = torch.Generator().manual_seed(0)
    qkv, gates, weight, a_log, dt_bias, norm = (
        torch.randn(shape, generator=generator).bfloat16().to(device)
        for shape in [(6, 64), (6, 2, 2), (64, 4), (2,), (2,), (16,)]
    )
    raw = DecayWeights(a_log - 2, dt_bias)

    def columns(mixed, gates):
        return *split_qkv(mixed, 1, 2, 16, 16), *gates.unbind(1)

    def prefill(tokens):
        segments = Segments((tokens,), (None,), device)
        mixed = platform.convolution(qkv[:tokens], weight, segments, silu=True)
        output, state = platform.delta_rule(*columns(mixed, gates[:tokens]), segments, raw)
        return output, final_states(qkv, 4, segments, None).contiguous(), state

    (whole, *_), (_, window, state) = prefill(6), prefill(2)
    expected = platform.gated_norm(whole, whole, norm, 1e-6)
    inputs = (qkv[:1].clone(), gates[:1].clone())

    def step():
        mixed = platform.convolution_step(inputs[0], weight, window, silu=True)
        output = platform.delta_rule_step(columns(mixed, inputs[1]), state, raw)
        return platform.gated_norm(output, output, norm, 1e-6)

    replay, outputs = platform.record(step), []
    waits()
    for token in range(2, 6):
        for place, column in zip(inputs, (qkv, gates), strict=True):
            place.copy_(column[token])
        outputs.append(replay().clone())
    assert waits() == []
    assert (torch.cat(outputs) - expected[2:]).abs().max() < 3e-2 * expected.abs().max()


@gpu
@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("1", "1")])
def test_tilelang_is_off_unless_the_user_asks(platform, monkeypatch, given, used):
    monkeypatch.delenv("FLA_TILELANG", raising=False)
    if given:
        monkeypatch.setenv("FLA_TILELANG", given)
    platform.claim_device(0, 1)
    assert os.environ["FLA_TILELANG"] == used


@pytest.fixture
def downloads(monkeypatch):
    """Collects the host tensors that a device is copied into."""
    from strict_device import operators

    targets, transfer = [], operators.transfer

    def note(source, origin, target, end, non_blocking):
        if end.type == "cpu":
            targets.append(target)
        transfer(source, origin, target, end, non_blocking)

    monkeypatch.setattr(operators, "transfer", note)
    return targets


def test_offload_reuses_pinned_slabs_and_never_waits(device, waits, downloads, monkeypatch):
    monkeypatch.setattr(offloading, "SLAB_BYTES", 64)
    tensors = [torch.arange(size, device=device).bfloat16() for size in (3, 100, 0, 32)]
    offloader, addresses = Offloader(), []
    for _ in range(2):
        offloader.offload([*tensors, tensors[1][5:]])
        offloader.offload(tensors)
        assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [0] * 4
        offloader.onload()
        for tensor in tensors:
            tensor += 1
        assert all(target.is_pinned() for target in downloads)
        assert sum(target.nbytes for target in downloads) == 2 * 135
        assert max(target.untyped_storage().nbytes() for target in downloads) == 64
        addresses.append([target.untyped_storage() for target in downloads])
        downloads.clear()
    assert addresses[0] == addresses[1]
    assert waits() == []
    assert [tensor.tolist() for tensor in tensors] == [[*range(2, n + 2)] for n in (3, 100, 0, 32)]


def test_frozen_weights_are_copied_out_once_until_they_are_loaded(checkpoint, downloads, tmp_path):
    samples = make_samples((3,), (4,))
    workers, policy = start_trainer(checkpoint, {"weight_decay": 10.0})
    reference = Trainer(workers, "reference", replace(policy.spec, optimizer=None))

    def copies_and_scores(trainer):
        downloads.clear()
        trainer.offload("weights")
        return bool(downloads), trainer.score(samples).outputs[0].tolist()

    (copied, scores), again = copies_and_scores(reference), copies_and_scores(reference)
    assert (copied, again) == (True, (False, scores))
    copies_and_scores(policy)
    policy.step(0.01)
    copied, trained_scores = copies_and_scores(policy)
    assert copied
    assert trained_scores != scores
    policy.save(tmp_path / "saved", background=False)
    reference.load(tmp_path / "saved")
    assert copies_and_scores(reference) == (True, trained_scores)


@gpu
def test_buckets_are_shared_although_the_user_turned_expandable_segments_on(
    platform, device, checkpoint, monkeypatch
):
    settings, given = "max_split_size_mb:512,expandable_segments:True", []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    monkeypatch.setattr(runtime.process, "expandable_segments", True)
    monkeypatch.setattr(
        torch._C,
        "_accelerator_setAllocatorSettings",
        lambda text: (given.append(text), runtime.configure_allocator(text)),
    )
    worker = Worker(0, platform, device, distributed=False)
    spec = start_trainer(checkpoint)[1].spec
    worker.objects["policy"] = FsdpBackend(replace(spec, optimizer=None), worker)
    sender = Sender("policy", True, worker)
    plan = ExchangePlan([sender.held()], [whole_boxes(spec.tensors)], torch.bfloat16, 2**30)
    link = SyncLink(plan, 0, None)
    assert sender.connect(link) == 1
    sender.begin()
    inbox = Inbox(link, 0, platform, device)
    (bucket,) = inbox.receive(sender.share_next())
    for name, block in inbox.exchange.unpack(bucket):
        assert block.values.cpu().equal(spec.source.read(name).bfloat16())
    assert inbox.finish() == sender.finish()
    assert given == ["max_split_size_mb:512,expandable_segments:False", settings]
    with pytest.raises(Refused, match="pidfd_getfd"):
        platform.share(torch.ones(3, device=device))


@gpu
@pytest.mark.parametrize(("network", "is_tcp"), [("Socket", True), ("IB", False)])
def test_the_network_is_read_from_the_log_of_nccl(platform, device, monkeypatch, network, is_tcp):
    def first_collective(tensor):
        assert (os.environ["NCCL_DEBUG"], tensor.device) == ("INFO", device)
        line = f"node:7:7 [0] NCCL INFO Using network {network}\nnode:7:7 [0] NCCL INFO Done\n"
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(line)

    monkeypatch.setattr(dist, "all_reduce", first_collective)
    assert platform.connect_ranks(device) == Transport(f"NCCL over {network}", is_tcp)
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    assert platform.connect_ranks(device) is None


@gpu
def test_the_log_of_nccl_explains_a_first_collective_that_fails(platform, device, monkeypatch):
    def failing(tensor):
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text("NCCL WARN No route to host\n")
        raise RuntimeError("unhandled system error")

    monkeypatch.setattr(dist, "all_reduce", failing)
    with pytest.raises(RuntimeError, match="No route to host"):
        platform.connect_ranks(device)


@gpu
@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_8", marks=pytest.mark.full)])
def test_recorded_decoding_draws_the_same_tokens(platform, family, tmp_path, monkeypatch):
    keys = ["rollout.max_new_tokens=70", "rollout.prompts_per_step=3", "rollout.cache_gib=0.001"]
    keys += ["validation.rows=1", "run.steps=1", "trainer.dtype=float32"]
    replays, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    recorded = train(tmp_path / "recorded", *keys, recipe=f"{family}/tiny").metrics[1]
    monkeypatch.setattr(platform, "can_capture_graph", lambda dtype, has_experts: False)
    eager = train(tmp_path / "eager", *keys, recipe=f"{family}/tiny").metrics[1]
    assert recorded["train/reward"] == eager["train/reward"]
    assert recorded["train/max_logprob_error"] < 2e-5
    assert len(replays) > 60


@gpu
def test_graphs_last_from_step_to_step_and_read_the_new_weights(platform, tmp_path, monkeypatch):
    recorded, record = [], platform.record
    monkeypatch.setattr(platform, "record", lambda step: recorded.append(step) or record(step))
    keys = ["rollout.max_new_tokens=4", "rollout.prompts_per_step=1", "validation.rows=1"]
    keys += ["reward.function=hashed", "trainer.dtype=float32", "optimizer.lr=0.05"]
    steps = train(tmp_path, *keys, "run.steps=5", recipe="qwen3/tiny").metrics[1:]
    assert len(recorded) <= 3, "one for each validation, and one for all the steps"
    assert max(step["train/max_logprob_error"] for step in steps) < 2e-5


@gpu
@pytest.mark.full
@pytest.mark.parametrize("keys", ["", "lora.rank=4", "rollout.placement=split rollout.devices=1"])
def test_the_graphs_of_a_samplers_own_copy_read_the_new_weights(keys, tmp_path):
    keys = [*keys.split(), "cluster.devices_per_node=2", "rollout.max_new_tokens=4", "run.steps=3"]
    keys += ["rollout.prompts_per_step=2", "validation.rows=1", "reward.function=hashed"]
    run = train(tmp_path, *keys, "trainer.dtype=float32", "optimizer.lr=0.05", recipe="qwen3/tiny")
    assert max(step["train/max_logprob_error"] for step in run.metrics[1:]) < 2e-5


def test_a_step_waits_once_although_samples_end_and_differ(platform, checkpoint, waits):
    workers, _ = start_trainer(checkpoint)
    (model,) = workers.call("asking", lambda worker: worker.objects["policy"].model)
    settings = [{}, {"top_p": 0.9}, {"temperature": 0.0}, {"top_k": 5}]
    requests = [
        Request(n, tuple(range(40)), SamplingParams(2 + n, frozenset(), **own), n, n % 2)
        for n, own in enumerate(settings)
    ]
    engine = BuiltinEngine(model, platform, 2**30, 64)
    engine.generate(Changes(requests, [], math.inf, steps=1))
    waits()
    assert len(engine.generate(Changes([], [], math.inf))) == len(requests)
    assert waits() == ["tolist"] * 4


@gpu
def test_a_kept_cache_serves_other_requests_as_a_new_one_does(platform, checkpoint, monkeypatch):
    workers, _ = start_trainer(checkpoint, dtype="float32")
    (model,) = workers.call("asking", lambda worker: worker.objects["policy"].model)
    engine = BuiltinEngine(model, platform, 2**30, 64, is_resident=True)
    served = engines.serve_at_random(engine, seed=1)
    engine.preempt()
    cache = engine._decoder.cache
    engines.assert_each_is_as_if_alone(served[-4:], engine)
    assert engine._decoder.cache is cache


@gpu
def test_a_cache_at_its_limit_is_kept_for_prompts_that_are_a_little_shorter(platform, checkpoint):
    workers, _ = start_trainer(checkpoint, dtype="float32")
    (model,) = workers.call("asking", lambda worker: worker.objects["policy"].model)
    engine, caches = BuiltinEngine(model, platform, 2**17, 64, is_resident=True), []
    for length in (39, 30, 39, 4):
        params = SamplingParams(3, frozenset())
        requests = [Request(n, tuple(range(length)), params, n, n // 4) for n in range(32)]
        engine.generate(Changes(requests, [], math.inf))
        caches.append(engine._decoder.cache)
    assert caches[0] is caches[1] is caches[2]
    assert caches[3].shape.sample_slots == 32 > 1.5 * caches[0].shape.sample_slots


@gpu
def test_recorded_decoding_follows_a_cache_that_grows(platform, checkpoint, monkeypatch):
    workers, _ = start_trainer(checkpoint, dtype="float32")
    (model,) = workers.call("asking", lambda worker: worker.objects["policy"].model)
    engine, replays, replay = BuiltinEngine(model, platform, 2**30, 64), [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    served = engines.serve_at_random(engine, seed=0)
    assert len(replays) > 10
    monkeypatch.setattr(platform, "can_capture_graph", lambda dtype, has_experts: False)
    engines.assert_each_is_as_if_alone(served, engine)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.1)])
def test_prompts_go_on_from_a_shared_prefix(dtype, tolerance, tmp_path):
    source = open_source(galley.load_recipe("qwen3_8/tiny"), tmp_path / "model")
    workers, trainer = start_trainer(source.folder, dtype=dtype)
    prefix, params = tuple(range(40)), SamplingParams(3, frozenset())
    with closing(BuiltinSampler(workers, trainer, 1.0)) as sampler:
        sampler.wake_weights()
        sampler.load_weights(0)
        sampler.wake_cache()
        found = sampler.generate([(*prefix, 1), (*prefix, 2, 3, 4, 5)], params)
        found += sampler.generate([(*t.prompt, *t.response.tolist(), 6) for t in found], params)
    for trajectory, scored in zip(found, trainer.score(found).outputs, strict=True):
        assert abs(scored.numpy() - trajectory.log_probs).max() < tolerance


@gpu
def test_two_passes_through_megatrons_experts_agree_exactly(tmp_path):
    source = open_source(scaled_down(galley.load_recipe("qwen3_moe/tiny")), tmp_path / "model")
    assert source.text_config["num_experts_per_tok"] > 2, "two terms add alike in either order"
    _, trainer = start_trainer(source.folder, backend="megatron")
    first, second = (trainer.score(make_samples()).outputs for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
