import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, Qwen3_5ForConditionalGeneration

from galley.family.tensors import count_parameters, text_config
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.model.trim import trim_model
from galley.ops.verify.reference import plain_model
from galley.recipe.model import Trim
from galley.testing import Conformance
from galley_qwen3_8 import FAMILY
from support.models import start_trainer
from support.runs import train


class TestQwen38(Conformance):
    recipe = "qwen3_8/tiny"
    agent_recipe = "qwen3_8/tiny-agent"


@pytest.mark.parametrize(
    ("model", "text", "vision"),
    [
        ("Qwen/Qwen3.5-9B", 8_953_803_264, 456_010_480),
        ("Qwen/Qwen3.8-27B", 26_895_998_464, 460_730_096),
    ],
)
def test_published_sizes(model, text, vision):
    config = FAMILY.published[model]
    assert count_parameters(FAMILY.tensors(text_config(config))) == text
    assert count_parameters(FAMILY.untrained_tensors(config)) == vision


@pytest.fixture
def trimmed(tmp_path):
    trim_model("Qwen/Qwen3.5-9B", Trim(params=600_000), tmp_path / "trimmed", revealing=True)
    return tmp_path / "trimmed"


@pytest.fixture
def published(trimmed, tmp_path):
    """Saved by transformers as the real ones are: sharded, with vision, MTP and mixed dtypes."""
    folder, tokenizer = tmp_path / "published", AutoTokenizer.from_pretrained(trimmed)
    config = AutoConfig.from_pretrained(trimmed)
    config.eos_token_id = config.text_config.eos_token_id = tokenizer.pad_token_id
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(config).bfloat16()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.randn(parameter.shape)
    model.save_pretrained(folder, max_shard_size="300KB")
    tokenizer.eos_token = tokenizer.pad_token
    tokenizer.save_pretrained(folder)
    mtp = {"mtp.fc.weight": torch.randn(8, 16).bfloat16(), "mtp.norm.weight": torch.randn(8)}
    save_file(mtp, folder / "mtp.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(mtp, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def as_bytes(tensors):
    return {
        k: (v.dtype, v.shape, v.view(torch.uint8).numpy().tobytes()) for k, v in tensors.items()
    }


def test_an_untrained_export_is_its_source(published, tmp_path):
    out = train(tmp_path / "run", f"model.path={published}", "run.steps=0").model_dir
    assert len(list(published.glob("*.safetensors"))) > 3
    assert as_bytes(stored(out)) == as_bytes(stored(published))
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (published / name).read_bytes()


def test_training_changes_the_text_model_alone(published, tmp_path):
    out = train(tmp_path / "run", f"model.path={published}").model_dir
    before, after = stored(published), stored(out)
    unchanged = {name for name in before if torch.equal(before[name].float(), after[name].float())}
    assert unchanged == {name for name in before if name.startswith(("model.visual.", "mtp."))}
    assert not Qwen3_5ForConditionalGeneration.from_pretrained(out, output_loading_info=True)[1][
        "missing_keys"
    ]


def test_the_end_of_a_turn_stops_an_answer_though_no_file_says_so(published):
    tokenizer = ChatTokenizer(SourceModel.open(str(published)), {})
    assert tokenizer.stop_ids == set(tokenizer.encode("<|im_end|><|endoftext|>"))


def test_a_text_only_checkpoint_trains_and_trims(trimmed, tmp_path):
    folder, model = tmp_path / "text", plain_model(trimmed)
    model.save_pretrained(folder, save_original_format=False)
    AutoTokenizer.from_pretrained(trimmed).save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_5_text"
    torch.testing.assert_close(
        start_trainer(folder)[1].weights(), model.state_dict(), rtol=0, atol=0
    )
    result = train(tmp_path / "run", f"model.path={folder}")
    assert result.metrics[-1]["train/max_logprob_error"] < 2e-4
    assert stored(result.model_dir).keys() == model.state_dict().keys()
    trim_model(str(folder), Trim(params=330_000, weights="cut"), tmp_path / "cut")
    assert stored(tmp_path / "cut").keys() == plain_model(tmp_path / "cut").state_dict().keys()


def test_a_trimmed_model_loads_whole_in_transformers(trimmed):
    _, loading = Qwen3_5ForConditionalGeneration.from_pretrained(trimmed, output_loading_info=True)
    assert not any(loading.values())
