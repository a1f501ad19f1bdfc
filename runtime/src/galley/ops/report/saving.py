"""Writes a report to a file, and tells Galley's reports from files of the same name."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from galley.files import set_aside, write_text
from galley.ops.report.history import History
from galley.ops.report.page import render_page

PICTURE_SOFTWARE = "Galley"
PAGE_MARK = b"style-src 'unsafe-inline'\">\n<title>Galley: "


def write_page(histories: Sequence[History], path: Path) -> None:
    """Writes the page with its checksum. A file in the way without a valid one is moved aside."""
    page = render_page(histories)
    if path.is_symlink() or (path.exists() and not _is_unedited(path)):
        set_aside(path)
    write_text(path, page + _checksum_line(page.encode()))


def is_free_or_report(path: Path) -> bool:
    """True if nothing is at the path, or a report that Galley wrote, even if edited since."""
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    is_picture = path.suffix.lower() == ".png"
    mark = f"tEXtSoftware\0{PICTURE_SOFTWARE}".encode() if is_picture else PAGE_MARK
    return mark in path.read_bytes()


def _is_unedited(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    page = content[: -len(_checksum_line(b""))]
    return content == page + _checksum_line(page).encode()


def _checksum_line(page: bytes) -> str:
    return f"\n<!-- sha256 {hashlib.sha256(page).hexdigest()} -->\n"
