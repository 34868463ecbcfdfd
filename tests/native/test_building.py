"""`pip` builds the extension with no torch at hand, and does without it if there is no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROBE = """
import torch, modestack as ms
from modestack._cli import main
ms.install()
ms.set_default_device("meta")
assert torch.ones(1).is_meta
print(ms.__file__)
main(["doctor"])
"""

pytestmark = pytest.mark.slow  # pip fetches setuptools for each build.


def run(*command, cwd, **variables):
    env = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["git URL", "wheel from the sdist", "no compiler"])
def test_installing(way, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "modestack", source / "modestack", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    target, variables = source, {}
    if way == "git URL":
        for command in ("init", "add .", "-c user.name=a -c user.email=a@b commit -m a"):
            run("git", *command.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    elif way == "wheel from the sdist":
        run(sys.executable, "-m", "build", cwd=source)
        (target,) = source.glob("dist/*.whl")
    else:
        variables = dict.fromkeys(("CC", "CXX"), str(tmp_path / "absent"))
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir")
    run(*pip, "--target", site, target, cwd=tmp_path, **variables)

    report = run(sys.executable, "-c", PROBE, cwd=site)
    assert report.startswith(str(site))
    assert ("off: the extension was not built" if variables else "native module  on") in report
