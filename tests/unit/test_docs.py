"""The docs name only files, pages and sections that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def names_of(path):
    """A page may leave out the package's folder, and any folders before the last it needs."""
    for parts in (path.parts, (path.parts[0], *path.parts[2:])):
        yield from ("/".join(parts[start:]) for start in range(len(parts)))


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_named_file_exists(page):
    files = [path.relative_to(ROOT) for path in ROOT.glob("[a-z]*/**/*.py")]
    known = {name for path in files for name in names_of(path)}
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text())) - {"reverse.py"}
    assert len(named) > 10
    assert named - known == set()


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages, dead = sorted(ROOT.glob("docs/*.md")), []
    for page in [*ROOT.glob("*.md"), *pages]:
        for file, anchor in re.findall(r"\]\((?!http)([^)\s#]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                dead.append(f"{page.name}: {file}#{anchor}")
    assert dead == []
    index = (ROOT / "README.md").read_text().partition("## Docs")[2]
    assert [page.name for page in pages if f"(docs/{page.name})" not in index] == []
