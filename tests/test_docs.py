"""These tests run the examples in the documentation. docs/testing.md says which commands are only parsed."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from distgemm.cli import app
from distgemm.doctor.runner import DoctorRunner

from .jobs import REPO_ROOT, skip_under_launcher

PAGES = {
    str(path.relative_to(REPO_ROOT)): path.read_text("utf-8")
    for path in [REPO_ROOT / "README.md", *REPO_ROOT.glob("docs/*.md")]
}
PARSE_ONLY_COMMENT = re.compile(r"#.*(needs a GPU|takes minutes|downloads a model)")
MODELS_CSV = "model,hidden,heads,kv_heads,head_dim\nsome,4096,32,8,128\n"


def find_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def list_python_programs(spawns_ranks):
    """Return a pytest parameter for each page: its Python blocks, joined into one program.

    `spawns_ranks` selects the programs that call `run_ranks`, as that of testing.md does, or else all the others.
    """
    params = []
    for page, text in sorted(PAGES.items()):
        program = "\n".join(find_code_blocks(text, "python"))
        calls_run_ranks = "run_ranks" in program
        if program and calls_run_ranks == spawns_ranks:
            marks = [pytest.mark.downloads] if 'from_pretrained("' in program else []
            params.append(pytest.param(program, id=page, marks=marks))
    return params


def find_shell_lines(text):
    """Return the lines of a page's shell blocks, followed by the table cells that hold a command."""
    block_lines = "".join(find_code_blocks(text, "sh")).replace("\\\n", "").splitlines()
    table_commands = re.findall(r"\| `((?:distgemm|python|pytest|sbatch|launch/\S+) [^`]+)` \|", text)
    return block_lines + table_commands


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
@pytest.mark.parametrize("program", list_python_programs(spawns_ranks=False))
def test_python_blocks_run_in_order(group, program, tmp_path):
    namespace = {}
    with chdir(tmp_path):
        exec(program, namespace)
    if "y" in namespace:
        assert namespace["y"].isfinite().all()
    else:
        assert namespace["group"].size == group.size


@skip_under_launcher
@pytest.mark.parametrize("program", list_python_programs(spawns_ranks=True))
def test_python_blocks_that_spawn_ranks_run_and_their_test_passes(program):
    namespace = {}
    exec(program, namespace)
    tests = [function for name, function in namespace.items() if name.startswith("test_")]
    assert len(tests) == 1
    world_size = tests[0].pytestmark[0].args[0]
    assert namespace["run_ranks"](tests[0], world_size) == [None, None]


class ParsingComplete(BaseException):
    """Signals that a command has read its arguments and files, and is about to start its ranks."""


def raise_parsing_complete(*args, **kwargs):
    raise ParsingComplete


def run_cli(*arguments):
    """Run a `distgemm` command, assert that it succeeds, and return its standard output."""
    if arguments[0] == "doctor" and torch.cuda.device_count():  # it forks, and this process may have initialized CUDA
        return subprocess.check_output([sys.executable, "-m", "distgemm", *arguments], text=True)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.stdout
    return result.stdout


run_cli_cached = cache(run_cli)  # several pages show the same command


def strip_launcher(tokens):
    """Remove a command's environment variables and launcher. tests/comm/test_startup.py runs the launcher scripts."""
    match tokens:
        case [assignment, *rest] if re.match(r"[A-Z_]+=", assignment):
            return strip_launcher(rest)
        case ["sbatch", *rest]:
            return strip_launcher(["python", *rest[rest.index("launch/slurm.sh") + 1 :]])
        case ["launch/torchrun.sh" | "launch/mpirun.sh", world_size, *rest] if world_size.isdecimal():
            return strip_launcher(["python", *rest])
        case ["python", "-m", *rest]:
            return rest
    return tokens


@pytest.fixture
def check_shell_line(tmp_path, monkeypatch, pytestconfig):
    """Return a function that checks a shell line, as typed in a clone of the repository.

    Unless its `should_run` is true, the command is stopped before it starts its ranks.
    """
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.csv").write_text(MODELS_CSV)
    for directory in ("configs", "examples"):
        (tmp_path / directory).symlink_to(REPO_ROOT / directory)

    def assert_parses(entry_point, *arguments):
        with monkeypatch.context() as patch:
            for target in ("distgemm.spawn.run.run_setup", "distgemm.init"):
                patch.setattr(target, raise_parsing_complete)
            patch.setattr(DoctorRunner, "run", raise_parsing_complete)
            with pytest.raises(ParsingComplete):
                entry_point(*arguments)

    def check_shell_line(line, should_run):
        for command in line.split("&&"):
            match strip_launcher(shlex.split(command, comments=True)):
                case ["distgemm", *arguments, ">", output_path] if should_run:
                    Path(output_path).write_text(run_cli_cached(*arguments))
                case ["distgemm", *arguments] if should_run:
                    run_cli_cached(*arguments)
                case ["distgemm", *arguments, ">", _] | ["distgemm", *arguments]:
                    assert_parses(run_cli, *arguments)
                case ["python", *arguments] if not should_run:
                    monkeypatch.setattr(sys, "argv", arguments)
                    assert_parses(runpy.run_path, arguments[0])
                case ["compute-sanitizer", *_, "python", script] if not should_run:
                    assert (REPO_ROOT / script).is_file()
                case ["pytest", *arguments]:
                    _, unknown_arguments = pytestconfig._parser.parse_known_and_unknown_args(arguments)
                    assert not unknown_arguments
                case ["pip", "install", *_, target] if re.fullmatch(r"\.(\[.*\])?", target):
                    extras = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())["project"][
                        "optional-dependencies"
                    ]
                    assert set(re.findall(r"\w+", target)) <= set(extras)
                case tokens:
                    pytest.fail(f"check_shell_line has no case for the command {tokens} with should_run={should_run}")

    return check_shell_line


@skip_under_launcher
@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if find_shell_lines(text)))
def test_shell_commands_run_or_parse(check_shell_line, page):
    for line in find_shell_lines(PAGES[page]):
        is_parse_only = page == "docs/figures.md" or PARSE_ONLY_COMMENT.search(line)
        check_shell_line(line, should_run=not is_parse_only)


@pytest.mark.parametrize(
    "line",
    [
        "distgemm run --no-such-flag",
        "distgemm run configs/missing.toml",
        "distgemm bench gemm --format int3",
        "launch/torchrun.sh -m distgemm run",
        "launch/torchrun.sh 2 examples/missing.py",
        "pytest --rank-moods cpu",
        "pip install .[gpu]",
    ],
)
def test_parse_only_check_rejects_an_invalid_command(check_shell_line, line):
    with pytest.raises((AssertionError, ValueError, OSError, pytest.fail.Exception)):
        check_shell_line(line, should_run=False)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve_and_code_blocks_name_a_known_language(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[page])
    page_directory = (REPO_ROOT / page).parent
    broken_links = [link for link in links if not (page_directory / link).exists()]
    assert broken_links == []
    languages = set(re.findall(r"^ *```(.*)\n(?s:.*?)```", PAGES[page], re.MULTILINE))
    assert languages <= {"python", "sh", "json", "toml", "text"}
