"""The experts that transformers chooses, to compare a sampler's routes with."""

import numpy as np
import torch

from galley.ops.verify import dialogue
from galley.ops.verify.reference import plain_model, plain_scores
from support.adapters import small_model
from support.runs import small_recipe
from support.sessions import open_session


@torch.no_grad()
def chosen_by_transformers(model, sample):
    """Returns each router's own choice at each input, given the routes of the layers before it."""
    chosen = []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
        for layer in model.model.layers
    ]
    plain_scores(model, [sample])
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1)[:-1].numpy().astype(np.uint8)


def check_a_runs_routes(folder, *keys):
    """Plays episodes of two turns that syncs interrupt, under weights that do not change."""
    base = small_model("qwen3_moe", folder / "base")
    keys = [f"model.path={base}", "trainer.routing_replay=true", "rollout.max_staleness=3", *keys]
    keys += [f"agent.environment={dialogue.__file__}:Dialogue", "agent.max_tokens=200"]
    keys += ["rollout.max_new_tokens=60", "rollout.stop=[a, b, c]", "rollout.prompts_per_step=2"]
    samples, model = [], plain_model(base)
    with open_session(small_recipe(folder / "run", *keys, "run.steps=20"), folder) as session:
        for _ in range(10):
            samples += session.sample().samples
            session.step(lr=0)
    assert {"stop", "length"} <= {sample.stop_reason for sample in samples}
    assert any(not sample.loss_mask.all() for sample in samples)
    assert any(len({*sample.policy_versions}) > 1 for sample in samples)
    wrong = [
        (np.sort(sample.routes) != np.sort(chosen_by_transformers(model, sample))).any(2).flatten()
        for sample in samples
    ]
    assert np.concatenate(wrong).mean() < 1e-3  # two logits may tie to within rounding
