"""The OpenAPI description, and the requests that Schemathesis generates from it."""

import os
import re
import subprocess
import sys

import pytest
import schemathesis

from tests.support.processes import ROOT
from tests.support.tools import template


def test_the_description_is_valid_and_the_docs_name_its_routes(gateway):
    description = gateway.get("/openapi.json")
    schemathesis.openapi.from_dict(description).validate()
    assert "tool_choice" in description["components"]["schemas"]["ChatBody"]["properties"]
    documented = set(re.findall(r"`(?:GET|POST) (/[^`]*)`", (ROOT / "docs/api.md").read_text()))
    paths = description["paths"]
    assert {path for path in paths if f"/v1{path}" not in paths} <= documented


@pytest.mark.timeout(3000)
def test_schemathesis_finds_no_server_error(gateway, start_worker, tmp_path):
    """Set SCHEMATHESIS_EXAMPLES to search for longer."""
    start_worker(template=template(), cells=512).say("Yes")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "1"]
    command += ["--max-examples", os.environ.get("SCHEMATHESIS_EXAMPLES", "12")]
    # A request may ask for 64 choices that each fill the context.
    command += ["--suppress-health-check", "all", "--request-timeout", "400"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert gateway.metric("/metrics", "requests_total") > 0
