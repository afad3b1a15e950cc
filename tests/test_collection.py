import os
import subprocess
import sys


def test_a_later_process_names_every_test_alike(request):
    """Parallel workers stop if they differ, which a timestamp in a name causes only sometimes."""
    names = {item.nodeid for item in request.session.items if item.path.suffix == ".py"}
    files = sorted({name.partition("::")[0] for name in names})
    listed = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *files],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        env={**os.environ, "PYTEST_ADDOPTS": ""},
    )
    assert listed.returncode == 0, listed.stdout[-2000:] + listed.stderr
    assert names - set(listed.stdout.splitlines()) == set()
