"""Fuzzes the server with schemathesis, which derives valid and invalid requests from the OpenAPI schema."""

import subprocess
import sys
from pathlib import Path

from testing.server import API_KEY, Server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
CONFIG = """
generation.max-examples = 150

# A request may set a short `timeout`, for which the documented 504 is correct.
checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "504"]

# These routes end in the same processor as /generate.
[[operations]]
include-path-regex = "sdapi|predictions|files"
generation.max-examples = 20
"""


def test_responses_conform_to_the_schema_and_are_never_500(tiny_model_directory, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Server(tiny_model_directory, "--max-steps", 20, "--max-images", 4, api_key=API_KEY) as server:
        schema_url = f"{server.wait_until_ready().url}/openapi.json"
        command = [Path(sys.executable).with_name("schemathesis"), "run", schema_url, "--checks", CHECKS]
        options = ["--seed", "1", "--header", f"Authorization: Bearer {API_KEY}"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert server.get_metric("requests_total", route="/generate", status="200") > 5
        assert server.get_metric("requests_total", route="/generate", status="422") > 100
        assert server.get_metric("requests_total", status="500") == 0
