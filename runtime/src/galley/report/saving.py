"""Writes a report to a file, and tells Galley's reports from files of the same name."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from galley.files import write_text
from galley.report.history import History
from galley.report.page import render_page

PICTURE_SOFTWARE = "Galley"
CHECKSUM = re.compile(rb"\n<!-- sha256 ([0-9a-f]{64}) -->\n")


def write_page(histories: Sequence[History], path: Path) -> None:
    """Ends the page with its checksum, which shows later whether someone has edited it."""
    page = render_page(histories)
    write_text(path, f"{page}\n<!-- sha256 {hashlib.sha256(page.encode()).hexdigest()} -->\n")


def may_replace(path: Path) -> bool:
    """Returns True if nothing is at the path, or a report that is as Galley wrote it."""
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    content = path.read_bytes()
    if path.suffix.lower() == ".png":
        return f"tEXtSoftware\0{PICTURE_SOFTWARE}".encode() in content
    if found := CHECKSUM.search(content):
        digest = hashlib.sha256(content[: found.start()]).hexdigest()
        return found.end() == len(content) and found[1].decode() == digest
    # The pages of earlier releases have no checksum.
    is_ours = b"style-src 'unsafe-inline'\">\n<title>Galley: " in content
    return is_ours and content.rstrip().endswith(b"</html>")
