"""Keeps tokens and keys out of what is printed and stored."""

import os
import re

SECRET_NAME = re.compile(r"(?i)(^|[_.-])(token|secret|password|(api|access)_?key)$")
# Hugging Face's tokens, the usual API keys, and a password in a URL.
SECRET_FORM = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{32,}|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)")
SHORTEST_SECRET = 12


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            text = text.replace(value, f"[{name}]")
    return SECRET_FORM.sub("[hidden]", text)


def looks_secret(key: str, value: str) -> bool:
    is_named_so = SECRET_NAME.search(key) and len(value) >= SHORTEST_SECRET and value[0] != "<"
    return bool(is_named_so) or redacted(value) != value
