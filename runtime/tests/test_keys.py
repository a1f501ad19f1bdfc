"""Every recipe key changes something."""

from functools import cache

import pytest

import galley
from galley.recipe.keys import sections_in, walk_keys
from support.runs import SMALL, without_timing

BASES = {
    "grpo": [*SMALL, "algorithm.epochs=2", "optimizer.lr=0.02"],
    "ppo": [*SMALL, "algorithm={name: ppo, epochs: 2, kl_coef: 0.1, critic_lr: 0.01}"],
    "distill": [
        *SMALL,
        "algorithm={name: distill, teacher: Qwen/Qwen3-0.6B, teacher_trim: {params: 200K}}",
    ],
    "dpo": ["algorithm={name: dpo, rows_per_step: 4}", "validation.rows=4", "run.steps=3"],
}
# An algorithm, the override to try, and what both runs need for it to apply.
CHANGES = [
    *(
        ("grpo", f"algorithm.{change}")
        for change in (
            "clip=0.1",
            "clip_high=0.5",
            "dual_clip=1.01",
            "ratio=sequence",
            "entropy_coef=0.1",
            "kl_coef=0.1",
            "reward_clip=0.5",
            "advantage_clip=0.5",
            "mask_overlong=true",
            "epochs=3",
            "minibatches=2",
            "normalize=none",
            "baseline=leave_one_out",
        )
    ),
    ("grpo", "algorithm.loss_normalization=constant", "rollout.max_new_tokens=40"),
    ("grpo", "algorithm.overlong_tokens=4", "algorithm.reward_clip=0.5"),
    (
        "grpo",
        "algorithm.overlong_penalty=2",
        "algorithm.overlong_tokens=4",
        "algorithm.reward_clip=0.5",
    ),
    ("grpo", "algorithm.importance_cap=1", "trainer.dtype=bfloat16"),
    ("grpo", "algorithm.correction=cispo"),
    (
        "grpo",
        "algorithm.importance_floor=1",
        "algorithm.correction=icepop",
        "trainer.dtype=bfloat16",
    ),
    ("grpo", "algorithm.dppo_threshold=0.001", "algorithm.correction=dppo"),
    ("grpo", "algorithm.dppo_divergence=kl", "algorithm={correction: dppo, dppo_threshold: 0.001}"),
    *(
        ("ppo", f"algorithm.{change}")
        for change in (
            "gamma=0.5",
            "gae_lambda=0.5",
            "whiten_advantages=false",
            "kl_in=loss",
            "value_clip=0.001",
            "critic_lr=0.1",
            "critic_warmup_steps=1",
        )
    ),
    *(
        ("dpo", f"algorithm.{c}")
        for c in ("loss=ipo", "beta=1", "label_smoothing=0.2", "rows_per_step=2")
    ),
    *(
        ("dpo", f"optimizer.{change}")
        for change in (
            "lr=0.01",
            "schedule=linear",
            "warmup_steps=2",
            "beta1=0.5",
            "beta2=0.5",
            "eps=0.1",
            "weight_decay=1",
            "max_grad_norm=0.001",
        )
    ),
    ("dpo", "optimizer.min_lr=1e-4", "optimizer.schedule=linear"),
    *(
        ("dpo", c)
        for c in (
            "data.system_prompt=Hi",
            "data.shuffle=false",
            "run.seed=1",
            "trainer.dtype=bfloat16",
        )
    ),
    *(
        ("grpo", f"rollout.{change}")
        for change in (
            "prompts_per_step=3",
            "samples_per_prompt=3",
            "max_new_tokens=3",
            "stop=[a, b, c, d, e]",
            "temperature=0.5",
            "top_k=5",
            "top_p=0.5",
            "max_staleness=1",
        )
    ),
    ("distill", "algorithm.teacher_coef=2"),
    ("distill", "algorithm.reward_coef=1"),
    ("grpo", "lora.rank=2"),
    ("grpo", "lora.alpha=2", "lora.rank=2"),
    ("grpo", "lora.targets=[v_proj]", "lora.rank=2"),
    ("grpo", "reward.weight=2"),
    ("grpo", "reward.failure_score=-1", "reward.require_stop=true"),
]
# What these change is no training metric, or needs inputs of its own; other files test each.
ELSEWHERE = (
    "algorithm.name",
    "algorithm.dynamic_sampling.",
    "algorithm.max_response_tokens",
    "algorithm.teacher",
    "model.",
    "lora.path",
    "rollout.merge_lora",
    "agent.",
    "data.train",
    "data.revision",
    "data.columns.",
    "data.validation",
    "data.chat_template",
    "data.max_bad_fraction",
    "data.max_prompt_tokens",
    "reward.function",
    "reward.arguments",
    "reward.extra.",
    "reward.timeout_seconds",
    "reward.workers",
    "reward.max_failure_rate",
    "reward.require_stop",
    "run.profile",
    "rollout.engine",
    "rollout.cache_gib",
    "rollout.keep_resident",
    "rollout.tp",
    "rollout.expert_parallel",
    "rollout.placement",
    "rollout.devices",
    "rollout.memory_fraction",
    "rollout.eager",
    "rollout.keep_stale_cache",
    "rollout.vllm_arguments",
    "trainer.",
    "cluster.",
    "optimizer.no_weight_decay",
    "optimizer.lr_scale",
    "rollout.per_sample_seeds",
    "validation.",
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.max_",
    "checkpoint.",
    "logging.",
)


def test_no_key_is_overlooked():
    keys = {key for key, field in walk_keys() if not sections_in(field.annotation)}
    tried = {change[1].partition("=")[0] for change in CHANGES}
    assert not {key for key in keys - tried if not key.startswith(ELSEWHERE)}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    @cache
    def run(algorithm, *overrides):
        keys = [*BASES[algorithm], *overrides, f"run.dir={tmp_path_factory.mktemp('run')}"]
        return without_timing(galley.train(galley.load_recipe("qwen3/tiny", keys)).metrics)

    return run


@pytest.mark.full
@pytest.mark.parametrize("case", CHANGES, ids=lambda case: case[1])
def test_key_changes_the_run(case, history):
    algorithm, change, *needed = case
    assert history(algorithm, *needed, change) != history(algorithm, *needed)
