from galley.family import Quirk

QUIRKS = (
    Quirk(
        name="no-prefix-cache",
        platform="ascend",
        versions={"vllm-ascend": "==0.23.*"},
        reason="A prefix cache grows the hybrid's blocks to about 2048 tokens, past most prompts.",
        vllm_arguments={"enable_prefix_caching": False},
    ),
)
