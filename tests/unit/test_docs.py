"""The pages that guide a reader through the code name only files that exist."""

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
