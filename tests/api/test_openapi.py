"""The committed OpenAPI document, and the daemon against it."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from shardmill.api import examples
from shardmill.api.openapi import openapi_document
from shardmill.jobs.submission import KINDS, parse_submission
from tests.support.daemon import Daemon

COMMITTED = Path(__file__).parents[2] / "openapi/openapi.json"


def test_the_committed_document_is_current():
    assert json.loads(COMMITTED.read_text()) == openapi_document(), "run `make openapi`"


def test_every_example_is_valid():
    components = openapi_document()["components"]
    assert examples.REQUESTS.keys() == KINDS.keys()
    shown = [("Job", examples.JOB), ("Problem", examples.PROBLEM)]
    for name, example in shown + [("JobRequest", each) for each in examples.REQUESTS.values()]:
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.validate(example, schema)
    for example in examples.REQUESTS.values():
        parse_submission(json.dumps(example))


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(tmp_path):
    checks = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_headers_conformance",
        "response_schema_conformance",
        "ignored_auth",
    ]
    (root := tmp_path / "root").mkdir()
    # A made-up tokenizer's name must not be looked up on the hub.
    with Daemon(root, token="schemathesis", env={"HF_HUB_OFFLINE": "1"}) as daemon:
        assert daemon.http.get("/openapi.json").json() == openapi_document()
        command = [Path(sys.executable).with_name("schemathesis"), "run", COMMITTED]
        command += ["--url", daemon.url, "--header", "Authorization: Bearer schemathesis"]
        command += ["--checks", ",".join(checks), "--max-examples", "25", "--seed", "1"]
        command += ["--suppress-health-check", "all", "--request-timeout", "60"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr
        assert daemon.client.list().jobs
    assert "Traceback" not in daemon.log
