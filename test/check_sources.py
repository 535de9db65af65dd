"""Rules for the C sources that no compiler checks. The lint stage gives it every file's name."""

import re
import sys
from collections import defaultdict
from pathlib import Path

COMMENT_OR_LITERAL = re.compile(
    r"""/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\\n""", re.DOTALL
)

# Opaque to its users, and defined by each back end for itself.
DEFINED_BY_EACH_BACK_END = {"mn_executable"}


def code_of(path):
    """With comments, literals and line continuations blanked, and everything else in its place."""

    def blank(match):
        spaces = re.sub(r"[^\n]", " ", match[0])
        return "0" + spaces[1:] if match[0][0] in "\"'" else spaces

    return COMMENT_OR_LITERAL.sub(blank, path.read_text())


def members(code, start):
    """Where each member after the one at `start` begins, to the end of that initialiser."""
    depth = 0
    for mark in re.compile(r"[({\[]|[)}\]]|,\s*").finditer(code, start):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if depth < 0:
            return
        if depth == 0 and mark[0][0] == "," and code[mark.end()] != "}":
            yield mark.end()


def filled_by_position(code):
    """A message's members follow its schema, so a new field would change what these mean."""
    for message in re.finditer(r"{\s*MN_MESSAGE\(", code):
        for at in members(code, message.start() + 1):
            if not code.startswith((".", "__VA_ARGS__"), at):
                yield code.count("\n", 0, at) + 1
                break


def complaints(paths):
    definitions = defaultdict(list)
    for path in paths:
        code = code_of(path)
        for line in filled_by_position(code):
            yield f"{path}:{line}: name each member of a message, as in `.ticket = 7`"
        for name in re.findall(r"^struct (mn_\w+) {", code, re.MULTILINE):
            definitions[name].append(str(path))
    for name, places in definitions.items():
        if len(places) > 1 and name not in DEFINED_BY_EACH_BACK_END:
            yield f"struct {name} is defined in {' and '.join(places)}"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(map(Path, sys.argv[1:]))) or None)
