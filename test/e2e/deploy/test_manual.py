"""The manual page and the shells' completion, against what each command's --help says."""

import os
import re
import subprocess

import pytest
from harness import BUILD, ROOT


def flags_in(text):
    return set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))


def offered(monsoon, *words):
    return [line.split("\t")[0] for line in monsoon.run("complete", *words).stdout.splitlines()]


def pages(monsoon, *command):
    """Each command that a --help lists, with its own --help."""
    text = monsoon.run(*command, "--help").stdout
    if command:
        yield command, text
    for word in re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE):
        yield from pages(monsoon, *command, word)


def shell(monsoon, *command):
    env = {**os.environ, "PATH": f"{BUILD}:{os.environ['PATH']}", "HOME": str(monsoon.folder)}
    return subprocess.run(
        command, cwd=monsoon.folder, env=env, capture_output=True, text=True, check=True, timeout=60
    ).stdout


def test_the_version_is_the_projects(monsoon):
    version = re.search(r"project\(monsoon VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert monsoon.run("--version").stdout == f"monsoon {version}\n"


def test_the_manual_and_completion_have_every_command_and_flag(monsoon):
    manual = monsoon.run("manual").stdout.replace("\\-", "-")
    sections = dict(part.split("\n", 1) for part in manual.split(".SS monsoon ")[1:])
    found = dict(pages(monsoon))
    assert {("train",), ("convert", "idx"), ("bench", "faults")} <= found.keys()
    for command, text in found.items():
        section = sections[" ".join(command)]
        assert set(re.findall(r"^\\fB(--[a-z-]+)", section, re.MULTILINE)) == flags_in(text)
        assert command[-1] in offered(monsoon, *command[:-1], "")
        assert flags_in(text) <= set(offered(monsoon, *command, "--"))
    assert "--blobs" in sections["submit features"] and "--framework" in sections["submit --"]
    assert "runner" not in sections


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sub", ["submit"]),
        ("--v", ["--version"]),
        ("train --sol", ["--solver"]),
        ("train --device ", ["auto", "cpu", "gpu"]),
        ("train -device g", ["gpu"]),
        ("train --codec=b", ["--codec=bf16"]),
        ("train --codec = b", ["bf16"]),
        ("train --shuffle --shu", ["--shuffle"]),
        ("train --solver ", []),
        ("submit ", ["train", "test", "features"]),
        ("submit --fra", ["--framework"]),
        ("submit --name test --blo", []),
        ("submit --wait features --blo", ["--blobs"]),
        ("submit -- python --", []),
        ("queues r", ["remove"]),
        ("completion ", ["bash", "zsh", "fish"]),
        ("nonsense --sol", []),
    ],
)
def test_what_a_tab_offers(monsoon, line, expected):
    assert offered(monsoon, *line.split(" ")) == expected


def test_an_unknown_shell_is_refused(monsoon):
    assert "bash, zsh or fish" in monsoon.fails("completion", "csh", status=2)


def test_bash_completes(monsoon):
    script = """
        source <(monsoon completion bash)
        complete -p monsoon
        COMP_WORDS=(monsoon train --co later) COMP_CWORD=2
        _monsoon monsoon
        echo "${COMPREPLY[@]}"
    """
    assert shell(monsoon, "bash", "-c", script).splitlines() == [
        "complete -o default -F _monsoon monsoon",
        "--consistency --codec",
    ]


@pytest.mark.slow
def test_fish_completes_flags_and_files(monsoon):
    monsoon.write("net.prototxt", "")
    script = """
        monsoon completion fish | source
        complete -C 'monsoon train --codec=b'
        complete -C 'monsoon describe --model ne'
    """
    assert shell(monsoon, "fish", "-c", script).split() == ["--codec=bf16", "net.prototxt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["fpath+=($PWD); compinit -u", "compinit -u; source <(monsoon completion zsh)"]
)
def test_zsh_completes_at_a_terminal(monsoon, setup):
    monsoon.write("_monsoon", monsoon.run("completion", "zsh").stdout)
    monsoon.write("net.prototxt", "")
    script = f"""
        zmodload zsh/zpty
        zpty terminal zsh -fi
        zpty -w terminal 'autoload compinit; {setup}'
        zpty -w terminal $'monsoon descr\\t--mod\\tne\\t\\C-aecho \\C-e > typed; exit'
        while zpty -r terminal line; do; done
    """
    shell(monsoon, "zsh", "-fc", script)
    assert (monsoon.folder / "typed").read_text() == "monsoon describe --model net.prototxt\n"


@pytest.mark.slow
def test_the_manual_is_well_formed(monsoon):
    monsoon.write("monsoon.1", monsoon.run("manual").stdout)
    shell(monsoon, "mandoc", "-Tlint", "-Werror", "monsoon.1")
    page = re.sub(".\b", "", shell(monsoon, "mandoc", "-Tascii", "monsoon.1"))
    assert "monsoon convert idx IMAGES LABELS OUT" in page
