"""The files in docker/ and docs/operations.md agree with the server that they deploy."""

import re
from dataclasses import asdict

import pytest
import typer.main
import yaml

from sigmaserve.api.connection import SHUTDOWN_TIMEOUT_SECONDS
from sigmaserve.cli import app
from sigmaserve.config import Limits
from sigmaserve.metrics import Metrics
from testing.server import ROOT

OPERATIONS_DOC = "docs/operations.md"
COMPOSE_FILE = "docker/compose.yaml"
DASHBOARD = "docker/grafana/dashboard.json"
DEPLOYMENT = "docker/kubernetes/deployment.yaml"
JOBS_COMPONENT = "docker/kubernetes/postgresql/kustomization.yaml"
METRIC_PATTERN = r"\bsigmaserve_[a-z_]+"
SERIES_SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_bucket", "_sum", "_count"]}


def read_file(path):
    return (ROOT / path).read_text()


def find_matches(pattern, path):
    """Return the set of matches, which must not be empty: a subset check would then pass vacuously."""
    matches = set(re.findall(pattern, read_file(path), re.MULTILINE))
    assert matches, f"{pattern!r} matches nothing in {path}"
    return matches


def get_serve_options():
    return typer.main.get_command(app).commands["serve"].params


def get_exported_series():
    """Return one set of series names for each metric."""
    metrics = [metric for metric in Metrics().registry.collect() if metric.name.startswith("sigmaserve_")]
    assert metrics
    return [{metric.name + suffix for suffix in SERIES_SUFFIXES[metric.type]} for metric in metrics]


@pytest.mark.parametrize(
    "path",
    [DASHBOARD, "docker/prometheus/alerts.yaml", "docker/kubernetes/autoscaling.yaml", JOBS_COMPONENT, OPERATIONS_DOC],
)
def test_referenced_metrics_are_exported(path):
    assert find_matches(METRIC_PATTERN, path) <= set().union(*get_exported_series())


@pytest.mark.parametrize("path", [DASHBOARD, OPERATIONS_DOC])
def test_exported_metrics_are_referenced(path):
    referenced = find_matches(METRIC_PATTERN, path)
    assert not [series for series in get_exported_series() if series.isdisjoint(referenced)]


@pytest.mark.parametrize(
    "path",
    ["docker/Dockerfile", COMPOSE_FILE, "docker/compose.postgresql.yaml", DEPLOYMENT, JOBS_COMPONENT, OPERATIONS_DOC],
)
def test_referenced_environment_variables_are_read_by_serve(path):
    variables = {option.envvar for option in get_serve_options()} | {"SIGMASERVE_MODELS"}
    assert find_matches(r"SIGMASERVE_[A-Z_]+", path) <= variables


def test_documented_limits_match_the_defaults():
    documented = dict(find_matches(r"^\| `--([a-z-]+)` \| ([\d.]+) \|", OPERATIONS_DOC))
    defaults = {option.name: option.default for option in get_serve_options() if option.rich_help_panel == "Limits"}
    assert documented == {name.replace("_", "-"): f"{default:g}" for name, default in defaults.items()}
    assert defaults.items() <= asdict(Limits()).items()


def test_docker_stop_timeout_exceeds_the_drain_timeout():
    services = yaml.safe_load(read_file(COMPOSE_FILE))["services"].values()
    timeouts = [service["stop_grace_period"].removesuffix("s") for service in services]
    timeouts += find_matches(r"--stop-timeout (\d+)", OPERATIONS_DOC)
    assert min(map(int, timeouts)) > Limits.drain_timeout + SHUTDOWN_TIMEOUT_SECONDS


def test_pods_share_no_sqlite_file():
    (container,) = yaml.safe_load(read_file(DEPLOYMENT))["spec"]["template"]["spec"]["containers"]
    assert {"name": "SIGMASERVE_JOB_STORE", "value": "none"} in container["env"]


def test_kubernetes_grace_period_exceeds_the_drain_timeout():
    pod = yaml.safe_load(read_file(DEPLOYMENT))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pre_stop_seconds = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    drain_timeout = float(environment["SIGMASERVE_DRAIN_TIMEOUT"])
    assert pod["terminationGracePeriodSeconds"] > pre_stop_seconds + drain_timeout + SHUTDOWN_TIMEOUT_SECONDS
