"""The Ascend platform, over the stand-ins of ci/stand_in. Nothing here runs on an NPU."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest
import torch

import galley
from galley.journal import read_journal
from galley.platform import PLATFORMS, Network
from support.runs import SMALL
from support.stand_in import ASCEND_LIBRARIES, on_stand_in

full = pytest.mark.full

EVERY_FAMILY = {"npu_fusion_attention TND", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}
MEGATRON = "trainer.backend=megatron trainer.tp=2"
TP2_PP2 = f"{MEGATRON} trainer.pp=2 cluster.devices_per_node=4"
FLOAT32 = "trainer.dtype=float32"


def verify(recipe, keys, fault=""):
    script = f"import sys, support.stand_in\n{fault}\nsupport.stand_in.verify(*sys.argv[1:])"
    return on_stand_in("-c", script, recipe, *keys.split())


@full
@pytest.mark.parametrize(
    ("recipe", "keys", "operators"),
    [
        (
            "qwen3_moe/tiny",
            f"{FLOAT32} {MEGATRON} trainer.ep=2 cluster.devices_per_node=2",
            EVERY_FAMILY | {"npu_grouped_matmul"},
        ),
        ("qwen3_8/tiny", "", EVERY_FAMILY | {"flash_gated_delta_rule", "npu_causal_conv1d_bwd"}),
        ("qwen3_moe/tiny", FLOAT32, EVERY_FAMILY | {"npu_grouped_matmul"}),
        ("qwen3/tiny-dpo", f"{FLOAT32} {TP2_PP2}", EVERY_FAMILY),
        (
            "qwen3_8/tiny",
            f"{FLOAT32} {MEGATRON} trainer.cp=2 cluster.devices_per_node=4",
            EVERY_FAMILY,
        ),
        (
            "qwen3/tiny-ppo",
            f"{FLOAT32} trainer.packing=false cluster.devices_per_node=2",
            {"npu_fusion_attention BSND"},
        ),
    ],
    ids=lambda value: re.sub(r"\w+\.(?=[a-z])", "", value) if isinstance(value, str) else "",
)
def test_gradients_match_transformers_through_the_fused_operators(recipe, keys, operators):
    result = verify(recipe, keys)
    assert result.stdout.endswith("failed: []\n"), result.stderr
    assert set(result.stdout.splitlines()[-2].split(",")) >= operators


@full
@pytest.mark.parametrize(
    "recipe", ["qwen3/tiny", "qwen3_moe/tiny", "qwen3_8/tiny", "qwen3/tiny-dpo"]
)
def test_training_and_resuming_on_megatron_follow_the_cpu(recipe, tmp_path):
    keys = ["algorithm.rows_per_step=8", "run.steps=3"] if "dpo" in recipe else SMALL
    keys = [*keys, FLOAT32, *MEGATRON.split(), "cluster.devices_per_node=2"]
    expected = galley.train(galley.load_recipe(recipe, [*keys, f"run.dir={tmp_path}/cpu"])).metrics
    for steps in (1, 3):
        command = ["train", recipe, *keys, f"run.dir={tmp_path}/npu", f"run.steps={steps}"]
        result = on_stand_in("-m", "galley", *command, "run.profile=[3]")
        assert result.returncode == 0, result.stderr
    assert " on ascend " in result.stdout
    assert len(list(tmp_path.glob("npu/profiles/step-000003/rank-*_ascend_pt*"))) == 2
    assert "INFO:megatron" not in result.stdout
    assert "attention: npu_fusion_attention" in result.stdout
    announced = "delta rule runs on a slow, portable kernel: fla_npu has no float32"
    assert (announced in result.stdout + result.stderr) == ("qwen3_8" in recipe)
    for ours, theirs in zip(
        read_journal(tmp_path / "npu/metrics.jsonl")[1:], expected[1:], strict=True
    ):
        assert ours.get("train/reward") == theirs.get("train/reward")
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)


KERNELS = "import torch, torch_npu; from galley.platform.kernels import ascend as kernels\n"


@full
@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        (
            "trainer.packing=false",
            "mask = kernels.padded_mask; kernels.padded_mask = lambda s: ~mask(s)",
        ),
        (
            "trainer.packing=false",
            "mask = kernels.padded_mask; kernels.padded_mask = lambda s: mask(s)[:, :, -1:]",
        ),
        (
            "",
            "op = torch_npu.npu_fusion_attention\ntorch_npu.npu_fusion_attention = "
            "lambda *a, scale, **k: op(*a, **k)",
        ),
    ],
    ids=["inverted mask", "padding-only mask", "missing scale"],
)
def test_a_planted_kernel_fault_is_found(keys, fault):
    result = verify("qwen3/tiny", f"{FLOAT32} {keys}", KERNELS + fault)
    assert "failed: ['log-probabilities'" in result.stdout or "wholly masked" in result.stderr


DETECT = """
import torch
from galley import platform
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 16  # as under MindSpeed
print(platform.detect_platform().name, platform.detect_platform().hardware())
platform.PLATFORMS["ascend"] = platform.PLATFORMS.pop("ascend")
print(platform.detect_platform().name)
"""


def test_the_npu_is_detected_before_a_cuda_that_only_seems_to_be_there():
    result = on_stand_in("-c", DETECT, STAND_IN_SOC_VERSION="223")
    assert result.stdout.split() == ["ascend", "ascend-a2", "cuda"], "the last is the planted order"


@full
def test_mindspeed_imported_late_is_refused():
    script = "import megatron.core, galley.recipe.schema as schema, galley.platform as platform\n"
    script += "platform.detect_platform().prepare_megatron(schema.Trainer())"
    assert "Megatron was imported before MindSpeed" in on_stand_in("-c", script).stderr


def test_a_torch_npu_that_does_not_load_is_reported(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    result = on_stand_in("-m", "galley", "doctor", path=[tmp_path])
    assert result.returncode == 2
    assert "torch_npu does not load: libhccl.so" in result.stderr


@full
def test_the_doctor_tries_every_operator_and_link():
    lines = on_stand_in("-m", "galley", "doctor").stdout.splitlines()
    passed = [line for line in lines if line.startswith("ok")]
    assert sum("limit" in line for line in passed) == 11, lines
    for subject in ("16 x stand-in NPU (ascend-a3)", "hccl all-reduce", "hccl weight sync"):
        assert any(subject in line for line in passed), lines
    assert any("vllm-ascend" in line and "install-ascend" in line for line in lines)


@full
def test_more_sequences_than_one_call_takes():
    script = (
        KERNELS
        + """
from galley.platform.kernels.table import PORTABLE
from galley.platform.kernels.segments import Segments
row = Segments((5, *[2] * 1500), (None, *[0] * 1500), torch.device("npu"))
heads = torch.randn(3, sum(row.lengths), 2, 8, device="npu", requires_grad=True)
outputs = [f(*heads, row, 0.3) for f in (kernels.FusionAttention(), PORTABLE["attention"].function)]
torch.testing.assert_close(*outputs)
ours, theirs = (torch.autograd.grad(output.square().sum(), heads)[0] for output in outputs)
assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()
"""
    )
    result = on_stand_in("-c", script)
    assert result.returncode == 0, result.stderr


def test_workers_and_replicas_get_their_variables(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    replica = PLATFORMS["ascend"].replica_environment(range(2, 4))
    assert replica["ASCEND_RT_VISIBLE_DEVICES"] == "6,7"
    assert replica["PYTORCH_NPU_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:False"
    monkeypatch.delenv("PYTORCH_NPU_ALLOC_CONF")
    unset = PLATFORMS["ascend"].replica_environment(range(1))
    assert unset["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:False"
    assert replica["VLLM_ASCEND_ENABLE_NZ"] == "0"
    worker = PLATFORMS["ascend"].worker_environment(Network("192.0.2.7", "eth1"))
    assert (worker["HCCL_IF_IP"], worker["HCCL_NPU_SOCKET_PORT_RANGE"]) == ("192.0.2.7", "auto")


def functions_in(source):
    nodes = ast.parse(source).body
    return {node.name: node.args for node in nodes if isinstance(node, ast.FunctionDef)}


@full
def test_the_stand_in_has_the_signatures_of_the_real_wheel(tmp_path):
    version = PLATFORMS["ascend"].stack["torch-npu"]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", f"torch-npu=={version}"]
    subprocess.run(download, cwd=tmp_path, check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))

    table = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    operators = functions_in((ASCEND_LIBRARIES / "torch_npu/operators.py").read_text())
    operators = {name: ours for name, ours in operators.items() if name.startswith("npu_")}
    assert len(operators) == 8
    for name, ours in operators.items():
        schema = re.search(rf"func: ({name}\(.*)", table)[1].replace("Tensor self", "Tensor input")
        real = {argument.name: argument for argument in torch._C.parse_schema(schema).arguments}
        positional = [argument.arg for argument in ours.args]
        assert positional == [n for n, a in real.items() if not a.kwarg_only][: len(positional)]
        defaults = [*zip(ours.args[::-1], ours.defaults[::-1], strict=False)]
        for argument, default in [*defaults, *zip(ours.kwonlyargs, ours.kw_defaults, strict=True)]:
            value = 2**31 - 1 if ast.unparse(default) == "UNLIMITED" else ast.literal_eval(default)
            assert value == real[argument.arg].default_value, (name, argument.arg)
        assert all(a.has_default_value() or n in positional for n, a in real.items())

    source = wheel.read("torch_npu/profiler/profiler.py")
    ours, real = (
        functions_in((ASCEND_LIBRARIES / "torch_npu/profiler.py").read_text()),
        functions_in(source),
    )
    names = [[a.arg for a in side["tensorboard_trace_handler"].args] for side in (ours, real)]
    assert names[0] == names[1]
    (profile,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == "profile")
    accepted = {argument.arg for argument in profile.body[0].args.kwonlyargs}
    assert {argument.arg for argument in ours["profile"].kwonlyargs} <= accepted

    package = wheel.read("torch_npu/npu/__init__.py").decode()
    real, exported = functions_in(package), set(functions_in(package))
    for node in ast.parse(package).body:
        file = f"torch_npu/npu/{getattr(node, 'module', '')}.py"
        if isinstance(node, ast.ImportFrom) and node.level == 1 and file in wheel.namelist():
            defined = functions_in(wheel.read(file))
            names = {alias.name for alias in node.names}
            exported |= defined.keys() if "*" in names else names
            real = defined | real
    shared = {"device_count", "empty_cache", "ipc_collect", "is_available", "set_device"}
    assert shared | {"max_memory_allocated", "synchronize"} <= exported
    for name, ours in functions_in((ASCEND_LIBRARIES / "torch_npu/npu.py").read_text()).items():
        assert name in exported
        assert ast.unparse(ours) == re.sub(r": [^=,]+", "", ast.unparse(real[name])), name
