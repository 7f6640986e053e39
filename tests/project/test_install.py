"""Installed outside the checkout, shardmill is whole and converts a checkpoint."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.checkpoints import DATA, assert_universal_is_true

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
CASE = "z2-plain-dp3"
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the project as it is on disk."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("app", "workers"):
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call(*git, "init", cwd=folder)
    call(*git, "add", ".", cwd=folder)
    call(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=folder)
    call(*git, "clean", "-fdX", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that a file missing from either is noticed."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(source, wheel):
    tracked = call("git", "ls-files", "app", "workers", cwd=source).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {name.split("/", 1)[1] for name in tracked}
    assert any("/migrations/" in name for name in shipped)
    assert any(name.startswith("shardmill/dashboard/") and ".html" in name for name in shipped)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_converts_a_checkpoint(origin, source, request, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # Lends the dependencies. Python does not follow the .pth files of a folder added this way,
    # so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    target = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, target, cwd=tmp_path)
    where = (
        "import shardmill as a, shardmill_workers as b; print(a.__file__, b.__file__, sep='\\n')"
    )
    for file in call(python, "-c", where, cwd=tmp_path).splitlines():
        assert Path(file).is_relative_to(packages)

    call(
        tmp_path / "venv/bin/shardmill", "convert", DATA / CASE / "checkpoint", "out", cwd=tmp_path
    )
    assert_universal_is_true(tmp_path / "out", CASE)
    # The demo starts the installed daemon, which needs its migrations.
    call(python, REPOSITORY / "scripts/demo.py", "demo", cwd=tmp_path)
    assert_universal_is_true(tmp_path / "demo/global_step3_universal", "gpt2-z3-dp2")
