"""Run the manual's examples on the demo's files, and check that the manual is complete.

A comment on the line above a block changes its treatment. `<!-- not run -->` has it checked
against the real options and signatures instead, and `<!-- save as NAME -->` writes it to a file.
"""

import ast
import inspect
import re
import shlex
from pathlib import Path

import pytest

import popstrat_dask as ps
from popstrat_dask.cli import load_commands
from tests.helpers import run_popstrat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = load_commands().commands
DEMO = ["popstrat", "demo", "--out", "demo"]
SHELLS = ("sh", "bash")
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def split_shell_lines(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [argv for argv in lines if argv]


def parse_commands(code):
    """Parse the `run_popstrat` commands without running them, and return their names."""
    lines = [
        argv[argv.index("popstrat") :] for argv in split_shell_lines(code) if "popstrat" in argv
    ]
    for _, name, *arguments in lines:
        if not {"--help", "--version"} & {name, *arguments}:
            COMMANDS[name].make_context(name, arguments)
    return [argv[1] for argv in lines]


def bind_calls(code):
    """Check each `ps.name(...)` against its signature."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="ps"), attr=name)):
                keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(getattr(ps, name)).bind_partial(*node.args, **keywords)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("manual"))
        run_popstrat(*DEMO[1:])
    return directory / "demo"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in read_page(page)], ids=lambda page: page.stem
)
def test_examples_run(page, demo_directory, tmp_path, monkeypatch):
    # A page sees the demo and its own earlier examples, as a reader who starts there does.
    monkeypatch.chdir(tmp_path)
    Path("demo").symlink_to(demo_directory)
    blocks = BLOCK.findall(read_page(page))
    namespace = {}
    assert 2 * len(blocks) == read_page(page).count("```"), "a block is indented or unclosed"
    for mark, language, code in blocks:
        if mark.startswith("save as "):
            Path(mark.removeprefix("save as ")).write_text(code, encoding="utf-8")
        elif language == "python":
            bind_calls(code)
            if mark != "not run":
                exec(compile(code, f"an example in {page.name}", "exec"), namespace)
        elif language in SHELLS and mark == "not run":
            parse_commands(code)
        elif language in SHELLS:
            for argv in split_shell_lines(code):
                assert argv[0] == "popstrat", f"put <!-- not run --> above {shlex.join(argv)}"
                if argv != DEMO:
                    run_popstrat(*argv[1:])
        else:
            assert not re.search("^popstrat ", code, re.MULTILINE), f"mark as sh: {code}"


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_help_example_and_manual_row(name):
    example = run_popstrat(name, "--help").output.partition("Example:")[2]
    assert name in parse_commands(example)
    assert f"\n| `{name}` |" in read_page("docs/commands.md")


def test_api_page_lists_exactly_the_public_names():
    assert set(re.findall(r"`ps\.(\w+)", read_page("docs/api.md"))) == set(ps.__all__)


def test_documented_options_exist():
    commands = [load_commands(), *COMMANDS.values()]
    option_names = {name for c in commands for p in c.params for name in p.opts + p.secondary_opts}
    for page in ("quickstart", "concepts", "commands", "methods"):
        assert set(re.findall(r"`(--[\w-]+)", read_page(f"docs/{page}.md"))) <= option_names | {
            "--help"
        }


@parametrize_pages
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", read_page(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links
