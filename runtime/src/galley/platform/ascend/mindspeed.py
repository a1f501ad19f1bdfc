"""Imports MindSpeed, which patches Megatron for the NPU."""

import importlib
import logging
import sys
from functools import cache
from importlib.util import find_spec

from galley.errors import InputError
from galley.recipe.schema import Trainer

ADAPTOR = "mindspeed.megatron_adaptor"


def prepare_mindspeed(layout: Trainer) -> None:
    _patch(layout.tp, layout.pp, layout.cp, layout.ep)


@cache  # a worker's models share one layout, and patches must not change under a model
def _patch(tp: int, pp: int, cp: int, ep: int) -> None:
    if find_spec("mindspeed") is None or find_spec(ADAPTOR) is None:
        raise InputError(
            "trainer.backend=megatron needs MindSpeed on Ascend, from its git repository; the "
            "package of that name is a placeholder. Run ci/stacks/install-ascend."
        )
    if "megatron.core" in sys.modules and ADAPTOR not in sys.modules:
        raise RuntimeError("Megatron was imported before MindSpeed, which can no longer adapt it.")
    # MindSpeed parses the command line, and what it finds there ends up in Megatron's config.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    # MindSpeed's import would make every rank log all that Megatron does.
    level, disabled = logging.root.level, logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))
    try:
        importlib.import_module(ADAPTOR).repatch(
            {
                "tensor_model_parallel_size": tp,
                "pipeline_model_parallel_size": pp,
                "context_parallel_size": cp,
                "expert_model_parallel_size": ep,
                "use_flash_attn": True,  # or it needs fixed lengths to build a mask
            }
        )
    finally:
        sys.argv = arguments
        logging.root.setLevel(level)
        logging.disable(disabled)
