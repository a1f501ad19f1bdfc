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


def main(command: str, *options: str) -> int:
    """The pages keep their places, so that one set of links serves the site and the repository."""
    readme = (ROOT / "README.md").read_text()
    manual = list(dict.fromkeys(re.findall(r"(?m)^\| \[.*?\]\((docs/.*?\.md)\)", readme)))
    guides = sorted(str(guide.relative_to(ROOT)) for guide in ROOT.glob("models/*/guide.md"))
    config = {
        "site_name": "Galley",
        "use_directory_urls": False,
        "theme": {"font": False, "features": ["navigation.sections"]},
        "markdown_extensions": ["tables", "pymdownx.superfences", {"toc": {"permalink": True}}],
        "nav": ["README.md", {"Manual": manual}, {"Models": guides}, "CONTRIBUTING.md"],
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
