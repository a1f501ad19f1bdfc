"""Keeps tokens and keys out of what is printed and stored."""

import os
import re
from collections.abc import Iterable

SECRET_NAME = re.compile(r"(?i)(token|secret|password|authorization|(api|access|secret)[_-]?key)$")
# This matches Hugging Face tokens, common API keys, bearer tokens and passwords in URLs.
SECRET_FORM = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{32,}|(?<=Bearer )[\w.~+/-]{16,}|(?<=://)[^\s/:@]*:[^\s/@]{9,}(?=@)"
)
SHORTEST_SECRET = 12
URL_USER_OR_QUERY = re.compile(r"(?<=://)[^\s/]*@|\?[^\s'\"]*=[^\s'\"]*")
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# These match `name=value`, a header's `name: value`, and `--name value` over two lines.
NAMED_VALUE = re.compile(
    r"(?m)(?:([\w-]+)(?:=|: (?:Bearer |Basic )?)|^(--[\w-]+)\n)(?=([^\s&$/-][^\s&$]{7,}))"
)
URL_PASSWORD = re.compile(r"://[^\s/:@]*:[^\s/@$]+@")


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


def words_hold_secret(words: Iterable[str]) -> bool:
    """True if a URL or a command spells out a secret, where it could say `${NAME}`."""
    text = VARIABLE.sub("$", "\n".join(words))
    names = (match[1] or match[2] for match in NAMED_VALUE.finditer(text))
    is_named_so = any(name == "key" or SECRET_NAME.search(name) for name in names)
    return is_named_so or bool(URL_PASSWORD.search(text)) or redacted(text) != text
