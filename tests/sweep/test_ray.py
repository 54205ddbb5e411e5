import contextlib
import csv
import importlib.util
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from fastda.errors import UserError
from fastda.storage.run_directory import read_metrics
from fastda.sweep import spec
from fastda.sweep.cluster import check_cluster, compute_resources
from fastda.sweep.runs import RunIndex
from tests.sweep.conftest import DEMO_TASK, TINY_SETTINGS

METHOD_ROWS = """
[methods]
quick = { method = "source_only", grid = { lr = [0.001, 0.01] } }
slow = { method = "source_only", steps = 300, checkpoint_every = 20, log_every = 20, eval_every = 300 }
refined = { refines = "quick" }
broken = { refines = "slow", lambda_ce = 1e39, steps = 2 }
"""


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the sweep extra")
@pytest.mark.slow
def test_local_ray_sweep_binds_loopback_resumes_and_reports_failure(write_sweep, tmp_path):
    file, output_directory = write_sweep(TINY_SETTINGS + DEMO_TASK + METHOD_ROWS), tmp_path / "out"
    sweep = spec.read_sweep(file)
    run_index = RunIndex(sweep, output_directory)
    first, second, slow = run_index.list_runs()
    command = [sys.executable, "-m", "fastda", "sweep", file, "--out", output_directory, "--jobs", "1"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["RAY_worker_niceness"] = "0"  # at Ray's default of 15, concurrent tests would starve the workers

    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 300
            while len(read_metrics(slow.path)) < 2:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            process_tree = [process, *filter(is_alive, process.children(recursive=True))]
            sockets = [connection for member in process_tree for connection in member.net_connections()]
            commands = [" ".join(member.cmdline()) for member in process_tree]
        finally:
            process.send_signal(signal.SIGINT)
        assert "same command resumes" in process.communicate(timeout=120)[1] and process.returncode == 130
    assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) >= 3
    assert all(
        is_loopback(address) for connection in sockets for address in (connection.laddr, connection.raddr) if address
    )
    assert any("gcs_server" in line for line in commands) and not any("dashboard.py" in line for line in commands)
    psutil.wait_procs(list(filter(is_alive, process_tree)), timeout=5)
    assert not any(map(is_alive, process_tree))
    assert [run.state for run in (first, second, slow)] == ["finished", "finished", "started"]
    assert "no result" in (output_directory / "table.md").read_text("utf-8")
    summary_mtime, first_record = (first.path / "summary.json").stat().st_mtime_ns, read_metrics(slow.path)[0]

    rerun = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    ((broken,),) = run_index.get_candidates(sweep.cells[-1])
    assert rerun.returncode == 1 and "1 run failed" in rerun.stderr and "Traceback" not in rerun.stderr
    assert f"{broken.name}: every update since step 1" in rerun.stderr
    assert "Traceback" in broken.error_path.read_text()
    assert (first.path / "summary.json").stat().st_mtime_ns == summary_mtime
    records = read_metrics(slow.path)
    assert records[0] == first_record and [record["step"] for record in records] == list(range(20, 301, 20))
    rows = {row["method"]: row for row in csv.DictReader((output_directory / "table.csv").read_text().splitlines())}
    assert {name: row["seeds"] for name, row in rows.items()} == {
        "quick": "1",
        "slow": "1",
        "broken": "0",
        "refined": "1",
    }
    assert f"{slow.read_json('summary.json')['target_accuracy']:.1f}" in rerun.stdout and rerun.stdout.startswith(
        "\nSweep\n"
    )


def test_check_cluster_rejects_unreachable_or_malformed_address():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # bound but not listening
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(UserError, match="cannot connect to a Ray cluster"):
            check_cluster(address)
        with pytest.raises(UserError, match="HOST:PORT"):
            check_cluster(f"ray://{address}")


def test_compute_resources_divides_gpus_and_cores_between_runs():
    cluster = [{"CPU": 4}, {"CPU": 48, "GPU": 8}, {"CPU": 64, "GPU": 2}]
    assert compute_resources(cluster, "auto", 3, None) == {"CPU": 2, "GPU": 0.3333}
    assert compute_resources(cluster, "cuda", 8, 4) == {"CPU": 4, "GPU": 0.125}
    assert compute_resources(cluster, "cpu", 3, None) == compute_resources(cluster[:1], "auto", 3, None) == {"CPU": 1}
    for device, cpus, message in (("cuda", None, "no GPU"), ("auto", 5, "largest Ray node has 4")):
        with pytest.raises(UserError, match=message):
            compute_resources(cluster[:1], device, 1, cpus)
