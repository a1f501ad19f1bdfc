"""Teaches SmolLM2 the shop's routine of three calls and an answer, so that episodes are real."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from random import Random
from typing import Any

from transformers.utils import get_json_schema

import galley
import shop
from galley_smollm2 import FAMILY
from workloads import MAX_PROMPT_TOKENS, MODEL, Workload

OPENINGS = ("Let me", "I will", "Now I will", "I am going to", "Please wait while I", "I need to")
PLANS = {
    shop.get_order: ("look up your order.", "find that order.", "open the order's record."),
    shop.track_parcel: ("track the parcel.", "ask the carrier.", "see where the parcel is."),
    shop.search_policy: ("check our rules.", "see what we can offer.", "read our policy."),
}
QUERIES = ("late parcel", "delayed delivery", "voucher for a delay", "late order refund")
APOLOGIES = ("Sorry,", "I am afraid", "Unfortunately", "I see that", "It turns out that", "Sadly")
OFFERS = ("We can offer you", "You will get", "I can send you", "Please accept", "You are due")
STEPS, ROWS_PER_STEP = 20, 2
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "galley-benchmarks")


def tuned_model(workload: Workload) -> str:
    """Returns the model's folder. It trains once, and again only if its lessons change."""
    tools = [get_json_schema(tool) for tool in shop.TOOLS]
    numbers = range(-STEPS * ROWS_PER_STEP, 0)  # the benchmark asks from 0 on
    rows = "".join(
        json.dumps({"messages": _transcript(workload, n), "tools": tools}) + "\n" for n in numbers
    )
    lessons = rows + FAMILY.tools_template.read_text()
    folder = CACHE / f"shop-{hashlib.sha256(lessons.encode()).hexdigest()[:12]}"
    if not (model := folder / "model").exists():
        print(f"    teaching the model to call tools, once, in {folder}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        _train(rows, folder).rename(model)
        shutil.rmtree(folder / "run")
    return str(model)


def _train(rows: str, folder: Path) -> Path:
    (folder / "rows.jsonl").write_text(rows)
    recipe = {
        "model": {"path": MODEL},
        "algorithm": {"name": "sft", "rows_per_step": ROWS_PER_STEP},
        "data": {
            "train": str(folder / "rows.jsonl"),
            "validation": None,
            "max_prompt_tokens": MAX_PROMPT_TOKENS,
            "chat_template": str(FAMILY.tools_template),
        },
        "optimizer": {"lr": 4e-4, "warmup_steps": 2, "schedule": "linear", "beta2": 0.95},
        "checkpoint": {"every": None},
        "run": {"steps": STEPS, "dir": str(folder / "run")},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return galley.train(galley.load_recipe(str(folder / "recipe.yaml"))).model_dir


def _transcript(workload: Workload, number: int) -> list[dict[str, Any]]:
    random = Random(f"transcript {number}")
    (messages,) = workload.chats([shop.question(number)])

    def call(tool: Any, **arguments: Any) -> str:
        plan = f"{random.choice(OPENINGS)} {random.choice(PLANS[tool])}"
        entry = {"type": "function", "function": {"name": tool.__name__, "arguments": arguments}}
        messages.append({"role": "assistant", "content": plan, "tool_calls": [entry]})
        messages.append({"role": "tool", "name": tool.__name__, "content": tool(**arguments)})
        return messages[-1]["content"]

    order = json.loads(call(shop.get_order, order_id=shop.order_asked_about(number)))
    parcel = json.loads(call(shop.track_parcel, parcel=order["parcel"]))
    voucher = (
        call(shop.search_policy, query=random.choice(QUERIES)).split("earns ")[1].split(".")[0]
    )
    answer = (
        f"{random.choice(APOLOGIES)} your {order['item']} is held up in {parcel['last_scan']} by "
        f"{parcel['cause']}, and is {parcel['days_late']} days late. "
        f"{random.choice(OFFERS)} {voucher}."
    )
    return [*messages, {"role": "assistant", "content": answer}]
