"""Chooses the environment variables that a job inherits from the shell that submits it."""

import os
import re
from collections.abc import Callable

from galley.credentials import redacted

FORWARDED = ("GALLEY_PLATFORM", "HF_ENDPOINT")
URL_WITH_CREDENTIALS = re.compile(r"^([^/]*//)?[^/]*@|\?")


def forwarded_variables(warn: Callable[[str], None]) -> dict[str, str]:
    """Returns the variables but no possible secret, since manifests and job lists are readable."""
    variables = {}
    for name in FORWARDED:
        value = os.environ.get(name, "")
        if URL_WITH_CREDENTIALS.search(value) or redacted(value) != value:
            warn(
                f"{name} may hold a password or a token, so it is not written into the job. Set it "
                "on the nodes, or in the Secret of --secret."
            )
        elif value:
            variables[name] = value
    return variables
