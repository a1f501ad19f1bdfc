"""Keeps tokens and keys out of what is printed and stored."""

import os
import re

SECRET_NAME = re.compile(r"(?i)(token|secret|password|authorization|(api|access|secret)[_-]?key)$")
# This matches Hugging Face tokens, common API keys, bearer tokens and passwords in URLs.
SECRET_FORM = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{32,}|(?<=Bearer )[\w.~+/-]{16,}|(?<=://)[^\s/:@]*:[^\s/@]{9,}(?=@)"
)
SHORTEST_SECRET = 12
URL_USER_OR_QUERY = re.compile(r"(?<=://)[^\s/]*@|\?[^\s'\"]*=[^\s'\"]*")


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            text = text.replace(value, f"[{name}]")
    return SECRET_FORM.sub("[hidden]", text)


def redacted_urls(text: str) -> str:
    """Also leaves out the user, password and query of each URL, where a key may have any form."""
    return redacted(URL_USER_OR_QUERY.sub("", text))


def looks_secret(key: str, value: str) -> bool:
    # Unlike a tokenizer's tokens, keys are one run of letters and digits.
    is_named_so = SECRET_NAME.search(key) and re.fullmatch(r"(?=.*\d)[\w.+/=-]{16,}", value)
    return bool(is_named_so) or redacted(value) != value
