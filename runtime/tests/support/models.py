"""Small checkpoints that transformers saves, and plain computations to compare with."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from galley.model.chatml import write_chatml_tokenizer
from galley.model.source import SourceModel
from galley.plan.placement import Placement
from galley.recipe import schema
from galley.recipe.rollout import Rollout
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers

VOCABULARY = 274


def save_model(folder, dtype=torch.float32, shard_size="1GB", **changes):
    config = Qwen3Config(
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "tie_word_embeddings": True,
        }
        | changes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # norms at their initial 1 would hide faults
            parameter.normal_(float(parameter.ndim == 1), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_chatml_tokenizer(folder)
    return folder


OPEN_GROUPS = []


def start_trainer(
    folder, optimizer=None, temperature=1.0, router_aux_loss_coef=0.0, devices=1, **keys
):
    """Its workers end with the test."""
    source, settings = SourceModel.open(str(folder)), schema.Trainer(**keys)
    placement = Placement(schema.Cluster(devices_per_node=devices), Rollout())
    workers = start_workers(placement, settings, source)
    OPEN_GROUPS.append(workers)
    adamw = schema.Optimizer(**(optimizer or {}))
    spec = TrainerSpec(source, settings, adamw, temperature, router_aux_loss_coef)
    return workers, Trainer(workers, "policy", spec)


def padded_log_probs(model, samples, temperature=1.0):
    """Each sample's scored log-probabilities, from one ordinary padded batch."""
    rows = [torch.tensor([*sample.prompt, *sample.response]) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
    logits = model(tokens, attention_mask=mask).logits[:, :-1].double() / temperature
    log_probs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return [
        row[len(s.prompt) - 1 :][: len(s.response)][torch.from_numpy(s.loss_mask)]
        for row, s in zip(log_probs, samples, strict=True)
    ]
