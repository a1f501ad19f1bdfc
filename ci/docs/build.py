"""build.py build | serve: the repository's Markdown as a site, in site/."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from galley.recipe.files import dump_yaml

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "CONTRIBUTING.md", "LICENSE", "docs/*", "models/*/guide.md", "models/*/*.png")


def manual_sections() -> dict[str, list[str]]:
    """Returns the pages that the README's tables list, under each heading of its Docs section."""
    docs = (ROOT / "README.md").read_text().partition("\n## Docs\n")[2]
    sections = (section.partition("\n") for section in docs.split("\n### ")[1:])
    return {
        title: re.findall(r"(?m)^\| \[.*?\]\((docs/.*?\.md)\)", table)
        for title, _, table in sections
    }


def main(command: str, *options: str) -> int:
    """The pages keep their places, so that one set of links serves the site and the repository."""
    manual = manual_sections()
    listed = {ROOT / page for pages in manual.values() for page in pages}
    if unlisted := sorted(page.name for page in set(ROOT.glob("docs/*.md")) - listed):
        sys.exit(f"Add these pages to a table in the README's Docs section: {', '.join(unlisted)}")
    guides = sorted(str(guide.relative_to(ROOT)) for guide in ROOT.glob("models/*/guide.md"))
    config = {
        "site_name": "Galley",
        "use_directory_urls": False,
        "theme": {"font": False, "features": ["navigation.sections"]},
        "markdown_extensions": ["tables", "pymdownx.superfences", {"toc": {"permalink": True}}],
        "nav": [
            "README.md",
            *({title: pages} for title, pages in manual.items()),
            {"Model families": guides},
            "CONTRIBUTING.md",
        ],
    }
    with TemporaryDirectory() as scratch:
        for page in (page for pattern in PAGES for page in ROOT.glob(pattern)):
            copy = Path(scratch, "docs", page.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(page, copy)
        Path(scratch, "mkdocs.yml").write_text(dump_yaml(config))
        generator = [
            sys.executable,
            "-m",
            "zensical",
            command,
            *["--strict"] * (command == "build"),
        ]
        if not (status := subprocess.run([*generator, *options], cwd=scratch).returncode):
            shutil.rmtree(ROOT / "site", ignore_errors=True)
            shutil.move(Path(scratch, "site"), ROOT / "site")
        return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
