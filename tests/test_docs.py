"""Run the commands that the README and the docs show, and hold what they print against the page.

A page is one session in an empty folder. In a ```console block, a line that starts with `$ ` is a command, and may end
in `# status N`; the lines below it are its output, in which `...` stands for anything and figures may differ.
`<!-- file: x -->` above a block writes it as the file x. A fixture that the page names as NAME.pt2 is provided.
"""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import typer.main

import fixtures
import lowering
from lower_model_cli.main import build
from lowering.passes import options, registry
from tests import forked

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"(?<![\w.])[-+]?\d[\d,.]*(e[-+]?\d+)?( (ms|s|[kMG]?B)\b)?|sha256:\w+")
NEEDS_A_SHELL = re.compile(r"[|&;<>$*`]")


@dataclass
class Command:
    line: str
    shown: list[str] = field(default_factory=list)

    @property
    def status(self):
        return int(found[1]) if (found := re.search(r"# status (\d+)", self.line)) else 0

    def run(self):
        words = shlex.split(self.line, comments=True)
        is_ours = words[0] == "lower-model" or (words[0] == "python" and words[1].endswith(".py"))
        if is_ours and not NEEDS_A_SHELL.search(self.line):
            return forked.run(words)
        return subprocess.run(["bash", "-c", self.line], capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def missing_from(self, output):
        """The lines of the page that were not printed. Lines may be wrapped otherwise, so spaces do not count."""

        def outline(text):
            return "".join(FIGURE.sub("0", text).split())

        printed = outline(output)
        return [line for line in self.shown if not all(outline(piece) in printed for piece in line.split("..."))]


def commands_of(block):
    found = []
    for line in block.replace("\\\n", " ").splitlines():
        if line.startswith("$ "):
            found.append(Command(line[2:]))
        else:
            found[-1].shown.append(line)
    return found


def provide_fixtures(text):
    known = {name for family in fixtures.FAMILIES for name in fixtures.names(family)}
    for name in known.intersection(re.findall(r"(\w+)\.pt2", text)):
        shutil.copy(fixtures.path(name), f"{name}.pt2")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.stem
)
def test_the_commands_of_a_page_do_what_it_shows(page, empty_folder, on_path):
    blocks = [block for block in BLOCK.findall(page.read_text()) if block[0] or block[1] == "console"]
    provide_fixtures("".join(text for _, _, text in blocks))
    for name, _, text in blocks:
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        for command in () if name else commands_of(text):
            result = command.run()
            told = f"$ {command.line}\n{result.stdout}{result.stderr}"
            assert result.returncode == command.status, told
            assert command.missing_from(result.stdout + result.stderr) == [], told


def test_output_may_differ_in_figures_and_wrapping_but_not_in_words():
    (command,) = commands_of("$ true\nprune (exact, 3 ms)\n  dropped 4 nodes ... of\n  layer1\n")
    assert command.missing_from("prune (exact, 1.2 s)\n  dropped 1,024 nodes and more of layer1") == []
    assert command.missing_from("prune (lossy, 3 ms)\n  dropped 4 nodes of layer2") == [*command.shown[::2]]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "code", BLOCK.sub("", page.read_text()))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def unmentioned(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)]


@pytest.mark.parametrize("name", registry.names())
def test_a_pass_has_a_page_with_all_its_options(name):
    assert unmentioned(name, options.options_of(registry.find(name))) == []


@pytest.mark.parametrize("name", typer.main.get_command(build()).commands)
def test_a_command_has_a_page_with_all_its_options(name):
    flags = [
        param.opts for param in typer.main.get_command(build()).commands[name].params if param.opts[0].startswith("-")
    ]
    assert [spellings for spellings in flags if unmentioned(name, spellings) == spellings] == []


def test_every_public_name_is_documented():
    assert unmentioned("python", lowering.__all__) == []
