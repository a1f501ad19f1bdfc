from galley.family import Quirk

QUIRKS = (
    Quirk(
        name="delta-rule-on-hopper",
        platform="cuda",
        hardware=("h100", "h200"),
        versions={"triton": ">=3.4,<3.7.1"},
        reason="Before 3.7.1, triton gets flash-linear-attention's gradient wrong on Hopper.",
        portable_kernels=("delta rule",),
    ),
)
