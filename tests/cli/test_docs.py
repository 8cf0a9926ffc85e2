"""The manual's links lead somewhere, and its commands have flags that exist."""

import re
import shlex

import pytest
from support.paths import ROOT

from glisk.cli.arguments import parse

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in re.findall(r"(?:^ *|\| )glisk (.*)", block.replace("\\\n", ""), re.M):
                yield re.split(" [>&]", line)[0]


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_commands(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.yaml").write_text("port: 8000")
    words = shlex.split(line, comments=True)
    assert parse(words).command == words[0]
