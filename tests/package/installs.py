"""Copies of the project and environments to install it in, both made without a network."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["dyadlib", "notebooks", "data", "CMakeLists.txt", "CITATION.cff", "LICENSE"]
SOURCES += ["README.md", "constraints.txt", "pyproject.toml", ".gitignore"]
NO_COMPILER = {"SKBUILD_WHEEL_CMAKE": "false", "SKBUILD_WHEEL_PY_API": "py3"}
# pip reads 0 as "no isolation", so the build backend is the one installed here.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_COMPILE": "0"}


def run(*command, cwd, status=0, **variables):
    """Run a command as a new user would, and return all that it printed."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DYADLIB", "PYTHONPATH"))}
    ran = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert ran.returncode == status, ran.stdout
    return ran.stdout


def copy_project(folder):
    """Return a new git repository that holds the working tree's sources."""
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns("__pycache__", "runs", ".*")
            shutil.copytree(ROOT / name, folder / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *arguments, cwd=folder)
    return folder


def build(kind, project, folder, **variables):
    """Return a new "wheel" or "sdist" of the project."""
    script = f"import sys, scikit_build_core.build as backend; backend.build_{kind}(sys.argv[1])"
    run(sys.executable, "-c", script, folder, cwd=project, **variables)
    (built,) = folder.glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return built


def environment(folder, *requirements):
    """Return the bin folder of a venv that links to our copies of these and what they need."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    wanted, seen = [Requirement(text) for text in requirements], set()
    while wanted:
        name, extras = wanted[-1].name, frozenset(wanted.pop().extras)
        if (name, extras) in seen:
            continue
        seen.add((name, extras))
        distribution = metadata.distribution(name)
        for needed in map(Requirement, distribution.requires or ()):
            marker = needed.marker
            if not marker or any(marker.evaluate({"extra": each}) for each in ("", *extras)):
                wanted.append(needed)
        record = distribution.read_text("RECORD") or ""
        for top in {line.split(",")[0].split("/")[0] for line in record.splitlines()}:
            if top not in ("..", "__pycache__") and not os.path.lexists(packages / top):
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def extra(name):
    """The requirements of one of the project's extras, as pyproject.toml has them now."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = list(project["dependencies"])
    for text in project["optional-dependencies"][name]:
        if Requirement(text).name == "dyadlib":
            found += [each for inner in Requirement(text).extras for each in extra(inner)]
        else:
            found.append(text)
    return found


def install(bin_folder, what, **variables):
    """Install with our pip, which refuses if the environment lacks a dependency."""
    pip = [sys.executable, "-m", "pip", "--python", bin_folder / "python"]
    run(*pip, "install", what, cwd=bin_folder, **variables)
