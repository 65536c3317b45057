"""MkDocs hooks that bring the source, the README, the changelog and the examples into the site."""

import re
import shutil
import tomllib
from pathlib import Path

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]


@event_priority(100)  # before mkdocstrings looks for the package
def on_config(config):
    """Assembles the package as it is installed, from the folders that pyproject.toml maps to it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    source = ROOT / "build/site-source"
    shutil.rmtree(source, ignore_errors=True)
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / folder, source / package.replace(".", "/"))


def on_files(files, config):
    """Adds a page for each file outside docs/ that the manual links to."""
    for page, name in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")):
        text = (ROOT / name).read_text("utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    for script in sorted(ROOT.glob("examples/*.py")):
        text = f"# examples/{script.name}\n\n```python\n{script.read_text('utf-8')}```\n"
        page, inclusion = f"examples/{script.stem}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=text, inclusion=inclusion))


def on_page_markdown(markdown, **_):
    """Points the links to an example's script at its page."""
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
