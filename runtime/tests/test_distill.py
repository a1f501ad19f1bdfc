"""On-policy distillation follows the reverse KL to a teacher, in any layout."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import galley
from galley.algorithms import distill
from galley.ops.evaluate import evaluate_recipe
from galley.ops.verify import comparison
from galley.ops.verify.reference import (
    make_samples,
    plain_gradients,
    plain_model,
    plain_scores,
    worst_relative_error,
)
from galley.ops.verify.rehearsal import rehearse
from galley.packing.batch import Sample
from galley.plan.summary import summarise
from galley.run.available_hardware import device_named, fit_of
from galley.run.folder import RunFolder
from galley.run.loop import _validation_score
from galley.run.teacher import PADDING_LOG_PROB
from support.adapters import layout_keys, small_model
from support.collectives import roles_under_fsdp2
from support.models import VOCABULARY, save_model
from support.runs import exported, small_recipe, train, write_jsonl
from support.sessions import open_session, perform, trainers_of

FAMILIES = ("smollm2", "qwen3", "qwen3_moe", "qwen3_8")


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


def keys_of(policy, teacher):
    return [f"model.path={policy}", "algorithm.name=distill", f"algorithm.teacher={teacher}"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), hidden_size=48, num_hidden_layers=3)


def step_and_keep(session):
    """Makes a step with only the calls that docs/api.md lists, and returns what came of it."""
    seen, manual = {}, (Path(__file__).parents[2] / "docs/api.md").read_text()
    public = {name: getattr(session, name) for name in re.findall(r"`session\.(\w+)", manual)}
    public["sample"] = lambda: seen.setdefault("rollout", session.sample())

    def keep_gradient():
        seen["gradient"] = trainers_of(session)["policy"].gradients()
        return session.step()

    public["step"] = keep_gradient
    metrics = perform(session, lambda _: distill.train_step(SimpleNamespace(**public)))
    return seen["rollout"], seen["gradient"], metrics


@pytest.mark.parametrize("reward_coef", [0, 0.5])
def test_the_gradient_is_that_of_the_sampled_reverse_kl(reward_coef, checkpoint, teacher, tmp_path):
    keys = ["algorithm.teacher_coef=2", f"algorithm.reward_coef={reward_coef}"]
    recipe = small_recipe(tmp_path, *keys_of(checkpoint, teacher), *keys, "rollout.temperature=0.8")
    with open_session(recipe, tmp_path) as session:
        rollout, gradient, metrics = step_and_keep(session)
    model, rewards = plain_model(checkpoint), rollout.rewards
    ours = plain_scores(model, rollout.samples, 0.8)
    divergence = ours.outputs - plain_scores(plain_model(teacher), rollout.samples, 0.8).outputs
    of_reward = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    advantages = reward_coef * ours.spread(of_reward.flatten()) - 2 * divergence.detach()
    (-(advantages * ours.outputs).mean()).backward()
    assert worst_relative_error(gradient, plain_gradients(model)) < 1e-4
    assert metrics["train/teacher_kl"] == pytest.approx(divergence.mean().item(), abs=1e-5)


def test_top_k_cuts_the_loss_but_not_the_divergence(checkpoint, teacher, tmp_path):
    recipe = small_recipe(tmp_path, *keys_of(checkpoint, teacher), "rollout.top_k=5")
    with open_session(recipe, tmp_path) as session:
        rollout, gradient, metrics = step_and_keep(session)
    model, samples, among_five = plain_model(checkpoint), rollout.samples, []
    ours, theirs = (plain_scores(m, samples).outputs for m in (model, plain_model(teacher)))
    for sample in samples:
        tokens = torch.tensor([*sample.prompt, *sample.response])
        logits = model(tokens[None]).logits[0, len(sample.prompt) - 1 : -1]
        chosen = logits.gather(1, tokens[len(sample.prompt) :, None])[:, 0]
        among_five.append(chosen - logits.topk(5).values.logsumexp(1))
    divergence = (ours - theirs).detach()
    (divergence * torch.cat(among_five)).mean().backward()
    assert worst_relative_error(gradient, plain_gradients(model)) < 1e-4
    assert metrics["train/teacher_kl"] == pytest.approx(divergence.mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "fsdp 1 rollout.temperature=0.7 rollout.top_k=20"),
        full("qwen3", "fsdp 1 rollout.top_p=0.8"),
        full("qwen3_moe", "fsdp 1 dtype=bfloat16"),
        full("qwen3_8", "fsdp 2 cp=2 lora.rank=4"),
        full("qwen3_moe", "megatron 2 ep=2 algorithm.teacher_layout={backend:megatron,ep:2}"),
    ],
)
def test_a_model_distilled_from_itself_has_no_gradient(family, layout, tmp_path):
    base = small_model(family, tmp_path / "base")
    keys = [key.replace(":", ": ") for key in layout_keys(layout)]
    result = train(tmp_path / "run", *keys_of(base, base), *keys, "run.steps=2")
    for step in result.metrics[1:]:
        assert (step["train/grad_norm"], step["train/teacher_kl"]) == (0, 0)


@pytest.mark.parametrize(
    ("policy", "layout", "teacher", "teacher_layout"),
    [
        pytest.param(
            "qwen3",
            "megatron 2 tp=2",
            "Qwen/Qwen3-30B-A3B",
            "{backend: megatron, ep: 2}",
            marks=pytest.mark.slow,
        ),
        full("qwen3", "fsdp 2", "Qwen/Qwen3.8-27B", "{backend: megatron, tp: 2}"),
        full("qwen3_8", "megatron 4 tp=2 cp=2", "Qwen/Qwen3-8B", "{}"),
        full("qwen3_moe", "megatron 4 pp=2 vpp=2", "Qwen/Qwen3-8B", "{backend: megatron, tp: 4}"),
        full("qwen3", "megatron 4 tp=4", "Qwen/Qwen3-8B", "{backend: megatron, pp: 2, cp: 2}"),
        full("qwen3", "fsdp 1 dtype=bfloat16", "Qwen/Qwen3-8B", "{offload_params: true}"),
        # Its head is padded to a multiple of 3, and so is wider than the policy's.
        full(
            "smollm2", "fsdp 3", "HuggingFaceTB/SmolLM2-135M-Instruct", "{backend: megatron, tp: 3}"
        ),
    ],
)
def test_a_teacher_of_another_family_and_layout_verifies_and_rehearses(
    policy, layout, teacher, teacher_layout, capsys
):
    keys = [f"algorithm.teacher={teacher}", f"algorithm.teacher_layout={teacher_layout}"]
    size = "100M" if policy == "smollm2" else "1B"
    keys += [*layout_keys(layout), "model.trim=null", f"algorithm.teacher_trim.params={size}"]
    recipe = galley.load_recipe(f"{policy}/tiny-distill", keys)
    verdict = comparison.verify(recipe)
    assert verdict.passed, verdict
    assert verdict.checks[-1].name == "teacher's log-probabilities"
    if "Qwen3-30B" not in teacher:  # which runs with every change
        assert all(step["train/teacher_kl"] > 0 for step in rehearse(recipe))
        assert "the teacher's layout" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize(
    ("key", "sharded"),
    [
        ("algorithm.teacher_layout.offload_params=true", {"teacher"}),
        ("algorithm.teacher_layout.backend=megatron", set()),
        ("trainer.offload_params=true", {"policy"}),
        ("trainer.backend=megatron", set()),
    ],
)
def test_a_lone_rank_puts_only_an_offloaded_model_under_fsdp2(
    checkpoint, teacher, tmp_path, key, sharded
):
    recipe = small_recipe(tmp_path, *keys_of(checkpoint, teacher), key)
    with open_session(recipe, tmp_path) as session:
        rollout, gradient, _ = step_and_keep(session)
        assert session._resources.workers.call("asking", roles_under_fsdp2) == [sharded]
    model = plain_model(checkpoint)
    ours, theirs = (plain_scores(m, rollout.samples).outputs for m in (model, plain_model(teacher)))
    ((ours - theirs).detach() * ours).mean().backward()
    assert worst_relative_error(gradient, plain_gradients(model)) < 1e-4


def with_head_of(width, source, folder):
    """Copies a model, with its tied head padded to this width by large rows."""
    shutil.copytree(source, folder)
    tensors, name = load_file(folder / "model.safetensors"), "model.embed_tokens.weight"
    padding = torch.randn(width - VOCABULARY, tensors[name].shape[1])
    save_file(tensors | {name: torch.cat([tensors[name], padding])}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": width}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        [],
        full(["cluster.devices_per_node=2", "algorithm.teacher_layout={backend: megatron, tp: 2}"]),
    ],
)
def test_a_teachers_wider_head_gives_its_padding_no_probability(keys, checkpoint, tmp_path):
    wide, samples = with_head_of(600, checkpoint, tmp_path / "wide"), make_samples()
    keys = [*keys_of(checkpoint, wide), *keys, "rollout.top_k=3"]
    with open_session(small_recipe(tmp_path, *keys), tmp_path) as session:
        scored = torch.cat(session.score(samples, "teacher"))
    expected = plain_scores(plain_model(checkpoint), samples).outputs.float()
    torch.testing.assert_close(scored, expected, rtol=0, atol=2e-4)


def test_a_token_beyond_the_teachers_head_is_penalised(checkpoint, tmp_path):
    wide = with_head_of(300, checkpoint, tmp_path / "wide")
    sample = Sample(prompt=(5, 299), response=np.array([7, 290, 8]), loss_mask=np.ones(3, bool))
    with open_session(small_recipe(tmp_path, *keys_of(wide, checkpoint)), tmp_path) as session:
        (scored,) = session.score([sample], "teacher")
    assert (scored == PADDING_LOG_PROB).tolist() == [False, True, False]


def test_another_tokenizer_is_refused_before_the_weights_are_read(checkpoint, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "model.safetensors").unlink()
    content = json.loads((other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(galley.InputError, match=r"another tokenizer.* 2 of .* 'a' .* 'b'"):
        train(tmp_path / "run", *keys_of(checkpoint, other))
    with pytest.raises(galley.InputError, match="another tokenizer"):
        fit_of(small_recipe(tmp_path, *keys_of(checkpoint, other)), device_named("h100"))


@pytest.mark.parametrize("reward", [[], full(["reward.function=null"])])
def test_prompts_need_no_answers(reward, checkpoint, teacher, tmp_path, caplog):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}"} for n in range(40)])
    (tmp_path / "recipe.yaml").write_text(f"data: {{train: {data}}}")
    keys = ["rollout={prompts_per_step: 4, samples_per_prompt: 1, max_new_tokens: 4}", *reward]
    keys += [*keys_of(checkpoint, teacher), f"run.dir={tmp_path / 'run'}", "run.steps=1"]
    result = galley.train(galley.load_recipe(tmp_path / "recipe.yaml", keys))
    last = result.metrics[-1]
    assert last["train/grad_norm"] > 0 < last["val/loss"]
    assert not {"train/reward", "val/accuracy"} & last.keys()
    assert not caplog.text
    folder = RunFolder(result.run_dir)
    again = evaluate_recipe(folder.read_recipe(), folder)
    assert again["val/loss"] == pytest.approx(last["val/loss"], abs=1e-4)


def test_a_reward_that_cannot_read_the_rows_may_be_left_out(checkpoint, teacher, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}"} for n in range(40)])
    keys = [*keys_of(checkpoint, teacher), f"data.train={data}", "reward.function=exact_match"]
    with pytest.raises(galley.InputError, match=r"reward\.function=null trains without it"):
        train(tmp_path / "run", *keys)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_distill_approaches_its_teacher(family, tmp_path):
    result = galley.train(galley.load_recipe(f"{family}/tiny-distill", [f"run.dir={tmp_path}"]))
    divergences = [step["train/teacher_kl"] for step in result.metrics[1:]]
    print(f"{np.mean(divergences[:3]):.3f} -> {np.mean(divergences[-3:]):.3f}")
    assert np.mean(divergences[-3:]) < 0.5 * np.mean(divergences[:3])


@pytest.fixture(scope="module")
def student_and_teacher(tmp_path_factory):
    """Has a teacher that names the first digit, and a student that mostly names the next higher."""
    folder = tmp_path_factory.mktemp("taught")

    def taught(name, *keys):
        recipe = galley.load_recipe("qwen3/tiny-sft", [f"run.dir={folder / name}", *keys])
        return galley.train(recipe).model_dir

    rows = [
        {"prompt": f"{n % 1000:03d}", "response": str((n // 100 + (n >= 1000)) % 10)}
        for n in range(4000)
    ]
    data = write_jsonl(folder / "rows.jsonl", rows)
    return taught("student", f"data.train={data}", "data.validation=null"), taught("teacher")


@pytest.mark.full
@pytest.mark.parametrize("keys", [[], ["rollout.max_staleness=2"], ["lora.rank=8"]], ids=str)
def test_a_student_learns_its_teachers_task_without_the_reward(keys, student_and_teacher, tmp_path):
    keys = [*keys_of(*student_and_teacher), f"run.dir={tmp_path}", "run.steps=30", *keys]
    result = galley.train(galley.load_recipe("qwen3/tiny-distill", keys))
    assert result.metrics[0]["val/accuracy"] < 0.3 < 0.8 <= result.metrics[-1]["val/accuracy"]


@pytest.mark.full
def test_an_agents_episodes_are_distilled_and_a_run_resumes_bit_for_bit(tmp_path):
    def run(folder, steps):
        keys = ["algorithm={name: distill, teacher: Qwen/Qwen3-0.6B, teacher_trim: {params: 300K}}"]
        keys += [f"run.dir={tmp_path / folder}", f"run.steps={steps}", "agent.max_stall_seconds=60"]
        return galley.train(galley.load_recipe("qwen3/tiny-agent", keys))

    unbroken, _ = run("unbroken", 6), run("resumed", 2)
    torch.testing.assert_close(exported(run("resumed", 6)), exported(unbroken), rtol=0, atol=0)
    assert any(step["train/turns"] > 1 for step in unbroken.metrics[1:])


@pytest.mark.full
def test_a_run_does_not_resume_under_another_teacher(checkpoint, teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "own")
    train(tmp_path / "run", *keys_of(checkpoint, own), "run.steps=1")
    save_model(own, hidden_size=64)
    with pytest.raises(galley.InputError, match="own: it holds other weights"):
        train(tmp_path / "run", *keys_of(checkpoint, own), "run.steps=2")


def test_a_plan_counts_the_teacher():
    keys = ["model.trim=null", "algorithm.teacher=Qwen/Qwen3-8B", "cluster.devices_per_node=2"]
    plan = summarise(fit_of(galley.load_recipe("qwen3/tiny-distill", keys), device_named("h100")))
    assert plan["memory_gib"]["backward"]["teacher"] == pytest.approx(8.19e9 / 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["algorithm.baseline=leave_one_out"], "'baseline' has no effect without reward_coef"),
        (["algorithm.reward_coef=1", "reward.function=null"], "reward_coef needs a reward"),
        (["algorithm.reward_coef=1", "rollout.samples_per_prompt=1"], "must be 2 or more"),
        (["model.trim=null", "algorithm.teacher=Qwen/Qwen3.8-27B"], "another tokenizer.* 248,320"),
        (["algorithm.teacher=/no/such"], "algorithm.teacher: There is no model folder"),
        (["algorithm.teacher_layout.tp=2"], "'tp' has no effect on fsdp"),
        (
            ["algorithm.teacher_layout={backend: megatron, ep: 2}", "cluster.devices_per_node=2"],
            r"(?s)algorithm.teacher: This layout.*This would: algorithm.teacher_layout.ep=1",
        ),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(galley.InputError, match=message):
        fit_of(galley.load_recipe("qwen3/tiny-distill", keys), device_named("h100"))


def test_the_loss_ranks_the_checkpoints_that_a_reward_cannot_tell_apart():
    scores = [
        _validation_score({"val/reward": reward, "val/loss": loss})
        for reward, loss in ((0.0, 5.0), (0.0, 4.0), (0.01, 9.0))
    ]
    assert scores[0] < scores[1] < scores[2]
