"""`run` and `check` on `jax.distributed`, with two local processes of two CPU devices each."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ACROSS_HOSTS = "4 forced host CPU devices on 2 hosts"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """For each host, what it saw in each scene of `host_worker.py`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # gRPC would send even a loopback connection through a proxy.
    env = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS" and not k.lower().endswith("_proxy")}
    command = [sys.executable, Path(__file__).with_name("host_worker.py")]
    logs, workers = [tmp_path_factory.mktemp("host") / "log" for _ in range(2)], []
    try:
        for host, log in enumerate(logs):
            with log.open("w") as file:
                workers.append(
                    subprocess.Popen([*command, str(host), str(port)], env=env, stdout=file, stderr=file)
                )
        for worker, log in zip(workers, logs):
            assert worker.wait(timeout=180) == 0, log.read_text()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [
        dict(
            json.loads(line.partition("SCENE")[2]) for line in log.read_text().splitlines() if "SCENE" in line
        )
        for log in logs
    ]


@pytest.mark.parametrize("scene", ["run a step", "run a plan", "run on spread arrays"])
def test_run_spans_both_hosts(hosts, scene):
    for host in hosts:
        assert host[scene]["hosts"] == [0, 1] and host[scene]["error"] < 1e-5


@pytest.mark.parametrize(
    ("scene", "devices"),
    [
        ("check a step", ACROSS_HOSTS),
        ("check a plan", ACROSS_HOSTS),
        ("check a step on spread arrays", ACROSS_HOSTS),
        ("check a plan on spread arrays", ACROSS_HOSTS),
        ("check on a smaller mesh", "2 forced host CPU devices"),
        ("check on a larger mesh", "6 virtual CPU devices"),
    ],
)
def test_check_passes_on_both_hosts(hosts, scene, devices):
    for host in hosts:
        assert (host[scene]["verdicts"], host[scene]["devices"]) == ([True, True, True], devices)


def test_each_host_runs_a_smaller_mesh_by_itself(hosts):
    seen = [host["run on a smaller mesh"] for host in hosts]
    assert [each["hosts"] for each in seen] == [[0], [1]] and all(each["error"] < 1e-5 for each in seen)


def test_blocks_are_each_hosts_own(hosts):
    assert [host["blocks"] for host in hosts] == [[0, 1], [2, 3]]


def test_a_host_outside_the_mesh_is_refused(hosts):
    inside, outside = (host["the first host's mesh"] for host in hosts)
    assert inside == "accepted" and "Call this only on hosts [0]" in outside


def test_both_hosts_learn_of_a_fault_on_one(hosts):
    for host in hosts:
        found = host["check a wrong plan"]
        assert found["verdicts"][0] is False and found["parted in"] == ["running_total"]
