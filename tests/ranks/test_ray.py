"""Two workers of a real local Ray cluster."""

import os
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from ranks.jobs import assert_same_run, train

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the `ray` extra")


@pytest.fixture(scope="module")
def python():
    """Runs Python with a cluster to connect to."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | private | loopback | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        start = f"start --head --block --port {port} --node-ip-address 127.0.0.1 --include-dashboard false --num-cpus 2"
        ray = [sys.executable, "-u", "-m", "ray.scripts.scripts"]
        subprocess.run([*ray, "get-auth-token", "--generate"], env=environment, capture_output=True, check=True)
        with subprocess.Popen([*ray, *start.split()], env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield lambda *arguments, cwd=None: subprocess.run(
                    [sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True
                )
            finally:
                head.terminate()
                head.communicate()


def test_the_command_trains_and_the_example_resumes_as_one_process_would(python, config, llama, tmp_path):
    limited = "-m", "greenroom", "train", "config.yaml", "checkpoint.time_limit=0.001", "output_dir=run"
    job = python(*limited, "--ray", "--nproc", "2", cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert (tmp_path / "run/checkpoints/step_1/critic_optimizer.1.safetensors").exists()
    job = python(Path(__file__).parents[2] / "examples/cluster/ray_train.py", config, "2")
    assert job.returncode == 0, job.stderr
    assert_same_run(tmp_path / "run", train(llama, tmp_path / "alone"))


def test_a_workers_bad_input_is_status_2(python, config):
    job = python("-m", "greenroom", "train", config, "data.train=absent.jsonl", "--ray", "--nproc", "2")
    assert job.returncode == 2, job.stderr
    assert "absent.jsonl" in job.stderr.partition("\nerror: ")[2]
