import json
import os
import platform
import signal
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from dyadlib.cli import main
from dyadlib.commands.reproduce import parse_value
from dyadlib.lab import kernel, runner
from dyadlib.lab.files import bundled

REPORT = """
import json, os, pathlib, sys
seen = {"size": size, "label": label, "python": sys.executable, "folder": os.getcwd()}
seen["variables"] = {k: v for k, v in os.environ.items() if k.startswith(("MALLOC", "DYADLIB"))}
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, whose notebooks the runner takes for its own."""
    for name in ("notebooks", "data"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(runner, "bundled", lambda name: tmp_path / name)
    monkeypatch.chdir(tmp_path)
    for name in ("DYADLIB_PRESET", "DYADLIB_OUT", "DYADLIB_DATA"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def add_notebook(project, name, code="pass", parameters="size = 1"):
    first = new_code_cell(f"preset = None\nout = None\n{parameters}")
    first.metadata.tags = ["parameters"]
    path = project / "notebooks" / f"{name}.ipynb"
    nbformat.write(new_notebook(cells=[first, new_code_cell(code)]), path)
    return path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digts"], "unknown notebook 'digts' (did you mean 'digits'?)"),
        (["--preset", "fast"], "unknown preset 'fast'"),
        (["-p", "preset", "fast"], "unknown preset 'fast'"),
        (["-p", "sise", "2"], "unknown parameter 'sise' (did you mean 'size'?)"),
        (["digits", "-p", "depth", "2"], "unknown parameter 'depth'"),
        (["--preset", "cpu", "-p", "preset", "gpu"], "disagree"),
        (["--out", "notebooks/01_digits.ipynb"], "is a file"),
        (["--out", "."], "own files"),
        (["--out", "data"], "own files"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(project, capsys, arguments, message):
    add_notebook(project, "01_digits")
    add_notebook(project, "02_words", parameters="depth = 1")
    before = set(project.rglob("*"))
    assert main(["reproduce", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert set(project.rglob("*")) == before


@pytest.mark.parametrize("through_a_link", [False, True])
def test_files_that_git_tracks_are_never_written(project, through_a_link):
    add_notebook(project, "01_digits")
    out = project / "paper"
    (out / "figures").mkdir(parents=True)
    (out / "figures" / "curve.png").touch()
    if through_a_link:
        out = project / "linked"
        out.mkdir()
        (out / "figures").symlink_to(project / "paper" / "figures")
    subprocess.run(["git", "init", "-q"], cwd=project / "paper", check=True)
    assert runner.make_plan(out=out).out == out
    subprocess.run(["git", "add", "figures"], cwd=project / "paper", check=True)
    with pytest.raises(ValueError, match="git tracks"):
        runner.make_plan(out=out)


def test_notebooks_run_once_in_order_with_the_parameters_that_they_take(project):
    digits = add_notebook(project, "01_digits")
    words = add_notebook(project, "02_words", parameters="depth: int = 1")
    add_notebook(project, "03_other")
    plan = runner.make_plan(["02_words.ipynb", "digits", "01_digits"], parameters={"depth": 3})
    assert list(plan.notebooks.items()) == [(digits, {}), (words, {"depth": 3})]


def test_the_kernel_gets_what_the_command_was_given(project, monkeypatch):
    source = add_notebook(project, "01_digits", REPORT, "size = 1\nlabel = None")
    before, out, label = source.read_bytes(), project / "my {runs}", 'é "a" \\n {size}\nb'
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "123456")
    parameters = ["-p", "size", "1e-3", "-p", "label", label]
    assert main(["reproduce", "--preset", "smoke", "--out", str(out), *parameters]) == 0

    seen = json.loads((project / "seen.json").read_text())
    assert (seen["size"], seen["label"]) == (0.001, label)
    assert (seen["python"], seen["folder"]) == (sys.executable, str(project))
    variables = seen["variables"]
    assert (variables["DYADLIB_PRESET"], variables["DYADLIB_OUT"]) == ("smoke", str(out))
    assert variables["MALLOC_TRIM_THRESHOLD_"] == "123456"
    assert ("MALLOC_MMAP_THRESHOLD_" in variables) == (platform.libc_ver()[0] == "glibc")
    assert source.read_bytes() == before
    assert str(project) not in (out / "notebooks" / source.name).read_text()


def test_failures_do_not_stop_the_run_and_all_reach_the_summary(project, capsys):
    add_notebook(project, "01_raises", "raise ValueError('no such digit')")
    add_notebook(project, "02_dies", "import os; os._exit(1)")
    add_notebook(project, "03_works", "display(1, metadata={'dyadlib': {'samples': ['toy']}})")
    assert main(["reproduce"]) == 1
    summary = capsys.readouterr().out.partition("1 of 3 notebooks finished at quick")[2]
    for expected in ("no such digit", "02_dies: FAILED", "03_works: ok", "SAMPLE: toy"):
        assert expected in summary
    assert "set DYADLIB_DATA" in summary
    assert len(list((project / "runs" / "quick" / "notebooks").iterdir())) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_the_run_and_its_kernel(project):
    wait = "import os, time; print('kernel', os.getpid(), flush=True); time.sleep(600)"
    add_notebook(project, "01_waits", wait)
    add_notebook(project, "02_next")
    script = (
        "import pathlib, signal, sys; from dyadlib import cli; from dyadlib.lab import runner\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "runner.bundled = pathlib.Path; sys.exit(cli.main(['reproduce']))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as run:
        kernel_id = next(int(line.split()[1]) for line in run.stdout if line.startswith("kernel"))
        run.send_signal(signal.SIGINT)
        assert run.wait(120) == 130
    with pytest.raises(ProcessLookupError):
        os.kill(kernel_id, 0)
    assert not (project / "runs" / "quick" / "notebooks" / "02_next.ipynb").exists()


@pytest.mark.parametrize(
    ("library", "threshold"),
    [(("glibc", "2.36"), str(2**30)), (("glibc", "2.31"), str(2**25)), (("", ""), None)],
)
def test_the_allocator_gets_only_settings_that_it_accepts(monkeypatch, library, threshold):
    monkeypatch.setattr(platform, "libc_ver", lambda: library)
    assert kernel.allocator_settings().get("MALLOC_MMAP_THRESHOLD_") == threshold


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("FALSE", False),
        ("None", None),
        ("1,2", [1, 2]),
        ("['IT-4']", ["IT-4"]),
        ("IT-4,DT-8", "IT-4,DT-8"),
        ("2024-01", "2024-01"),
        ("'2024'", "2024"),
        ("../my pairs", "../my pairs"),
        ("", ""),
    ],
)
def test_values_are_read_as_typed(text, value):
    assert (parse_value(text), type(parse_value(text))) == (value, type(value))


@pytest.mark.parametrize("path", sorted(bundled("notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_every_notebook_opens_in_the_same_way(path):
    def install_cell(notebook):
        cells = nbformat.read(notebook, as_version=4).cells
        return next(cell.source for cell in cells if cell.cell_type == "code")

    assert {"preset", "out"} <= runner.declared_parameters(path)
    assert install_cell(path) == install_cell(path.with_name("02_mnist.ipynb"))
