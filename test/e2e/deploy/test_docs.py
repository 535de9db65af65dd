"""The docs' links lead somewhere, and their commands have the flags that they are given."""

import functools
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
PAGES += [
    page for top in ("docs", "examples", "deploy") for page in sorted(ROOT.glob(f"{top}/**/*.md"))
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The words after each `monsoon` that starts a command, up to any other program's."""
    for language, block in CODE_BLOCK.findall(page.read_text()):
        lines = block.replace("\\\n", " ") if language in ("sh", "bash") else ""
        for line in re.findall(r"^(?:exec )?(?:srun .*? |\S+/)?monsoon (.*)", lines, re.MULTILINE):
            yield shlex.split(re.split(r" (?:--|\||&&|>|#) |; ", line)[0])


@functools.cache
def offered(*words):
    result = subprocess.run(
        [PROGRAM, "complete", *words], capture_output=True, text=True, check=True
    )
    return {line.split("\t")[0] for line in result.stdout.splitlines()}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_have_their_flags(page):
    for words in commands(page):
        assert words[0] in offered("") | offered("--"), words
        known = offered(*words, "--")
        if words[0] == "resubmit":
            known = offered("submit", "--") | {"--resume"}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known, words


def test_commands_are_found():
    assert ["doctor"] in commands(ROOT / "docs/guides/gpu.md")


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)#]+\.md)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - {index} <= listed


def test_pages_that_the_source_names_exist():
    tops = ["bench", "cli", "client", "cmake", "deploy", "kernels", "lib", "scripts"]
    tops += ["scheduler", "server", "worker"]
    for source in filter(Path.is_file, (path for top in tops for path in (ROOT / top).rglob("*"))):
        for page in re.findall(rb"\bdocs/[a-z/-]+\.md", source.read_bytes()):
            assert (ROOT / page.decode()).exists(), source
