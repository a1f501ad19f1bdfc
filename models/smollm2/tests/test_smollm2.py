import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import galley
from galley.testing import Conformance
from support.runs import SMALL, diagnoses_of, write_jsonl


class TestSmolLM2(Conformance):
    recipe = "smollm2/tiny"
    agent_recipe = "smollm2/tiny-agent"


def train(recipe, folder, *overrides):
    return galley.train(galley.load_recipe(recipe, [f"run.dir={folder}", *overrides]))


def test_real_weights_train_on_a_file_and_generate_in_transformers(tmp_path):
    rows = [{"question": "What is 2 + 3?", "answer": "2 + 3 = <<2+3=5>>5\n#### 5"}]
    result = train(
        "quickstart",
        tmp_path / "run",
        f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}",
        SMALL[0],
        "rollout.prompts_per_step=1",
        "rollout.max_new_tokens=12",
        "checkpoint.every=null",
        "run.steps=1",
    )
    assert result.metrics[-1]["train/grad_norm"] > 0
    assert result.metrics[-1]["train/max_logprob_error"] < 2e-4

    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert model.dtype == torch.float32
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=10)[0])


@pytest.mark.full
def test_quickstart_learns(tmp_path):
    metrics = train("quickstart", tmp_path).metrics
    assert metrics[0]["val/accuracy"] <= 0.1
    assert metrics[-1]["val/accuracy"] >= 0.6
    assert max(step["train/max_logprob_error"] for step in metrics[1:]) < 2e-4
    assert diagnoses_of(tmp_path) == []


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["addition-ppo", "addition-dpo"])
def test_real_weights_improve(recipe, tmp_path):
    metrics = train(recipe, tmp_path).metrics
    assert metrics[-1]["val/accuracy"] >= metrics[0]["val/accuracy"] + 0.2
