"""The main jobs, on the lowest versions that pyproject.toml allows and on the newest Python.

Each needs an environment of its own, so only `.ci/run` and `pytest tests/project/versions.py` run
these. torch is left out: no job here imports it, and PyPI's builds take gigabytes.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.corpus.samples import read_rows
from tests.support import checkpoints, services
from tests.support.files import read_tree, upload, write_tree

REPOSITORY = Path(__file__).parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [r for r in map(Requirement, PROJECT["dependencies"]) if r.name != "torch"]
CASE = "gpt2-z3-dp2"

IMPORT_EVERYTHING = """
import importlib, pkgutil, shardmill, shardmill_workers
for package in (shardmill, shardmill_workers):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        try:
            if not module.name.endswith((".__main__", ".migrations.env")):
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name not in ("ray", "torch", "transformers"):
                raise
"""


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return call(sys.executable, "-m", "uv", *arguments, env={**os.environ, "UV_SYSTEM_CERTS": "1"})


@pytest.fixture(scope="module", params=["lowest", "newest"])
def scripts(request, tmp_path_factory):
    """The folder of an environment's programs."""
    folder, is_lowest = tmp_path_factory.mktemp(request.param), request.param == "lowest"
    base = sys.executable if is_lowest else services.require_program("newest-python")
    uv("venv", "--python", os.path.realpath(base), folder / "venv")
    for name in ("app", "workers"):  # a build leaves files in its source
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    choice = ("--python", folder / "venv")
    resolution = ("--resolution", "lowest-direct" if is_lowest else "highest")
    uv("pip", "install", *choice, *resolution, "--only-binary=:all:", *REQUIREMENTS)
    uv("pip", "install", *choice, "--no-deps", folder)
    if is_lowest:
        require_lowest(json.loads(uv("pip", "list", *choice, "--format=json")))
    return folder / "venv/bin"


def require_lowest(packages):
    """A bound that cannot be installed would never be tried."""
    installed = {package["name"].lower().replace("_", "-"): package for package in packages}
    for requirement in (r for r in REQUIREMENTS if not r.marker or r.marker.evaluate()):
        (bound,) = (one.version for one in requirement.specifier if one.operator in (">=", "=="))
        found = installed[requirement.name.lower().replace("_", "-").replace(".", "-")]["version"]
        assert Version(found) == Version(bound), f"the lowest that installs for {requirement}"


def test_every_module_imports(scripts):
    call(scripts / "python", "-I", "-c", IMPORT_EVERYTHING)


def test_the_daemon_converts_a_checkpoint(scripts, tmp_path):
    call(scripts / "python", REPOSITORY / "scripts/demo.py", "demo", cwd=tmp_path)
    checkpoints.assert_universal_is_true(tmp_path / "demo/global_step3_universal", CASE)


def test_the_command_converts_from_s3_to_s3(scripts, s3_url, tmp_path):
    source = upload(checkpoints.source(CASE), f"{s3_url}/in")
    (config := tmp_path / "config").write_text("[default]\n")  # which brings botocore in
    with services.environment({"AWS_CONFIG_FILE": str(config)}):
        call(scripts / "shardmill", "convert", source, f"{s3_url}/out")
    write_tree(tmp_path / "out", read_tree(f"{s3_url}/out"))
    checkpoints.assert_universal_is_true(tmp_path / "out", CASE)


def test_a_corpus_is_tokenized_with_a_tokenizer_of_the_hub(scripts, hub, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hub.push("team/words", {"tokenizer.json": tokenizer.to_str().encode()})
    (tmp_path / "corpus.jsonl").write_text('{"text": "a b"}\n \n{"text": "b c a", "n": NaN}\n')
    arguments = ("corpus.jsonl", "out", "--tokenizer", "team/words")
    call(scripts / "shardmill", "preprocess", *arguments, cwd=tmp_path)
    (index,) = tmp_path.glob("out*.idx")
    assert read_rows(index.with_suffix("")) == [[1, 2], [2, 0, 1]]
