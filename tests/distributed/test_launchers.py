import json
import os
import subprocess
import sys
from pathlib import Path

from distributed.workers import PATIENCE, free_port, on_ranks
from gpu.work import wait_for_rank_0
from support import charges

LAUNCH = Path(__file__).parents[2] / "launch"


def launched(script, shards, out, **variables):
    path = os.pathsep.join([variables.pop("stubs", ""), str(Path(sys.executable).parent), os.environ["PATH"]])
    words = [LAUNCH / script, "embed", shards, "--out", out, "--epsilon", "1", "--size", "8", "--preset", "images"]
    environment = os.environ | {"PATH": path.lstrip(os.pathsep), "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.Popen([*words, "--json"], env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0
    return text


def test_one_node(shards, tmp_path):
    out = tmp_path / "a release; $HOME"
    assert json.loads(output(launched("one-node.sh", shards, out, RANKS="2")))["release"] == str(out)
    assert (out / "release.json").exists() and len(charges(shards)) == 1


def test_two_nodes_over_loopback(shards, tmp_path):
    cluster = {"NODES": "2", "HEAD": "127.0.0.1", "PORT": str(free_port()), "RANKS": "1"}
    nodes = [launched("several-nodes.sh", shards, tmp_path / "release", NODE=node, **cluster) for node in "01"]
    first, second = map(output, nodes)
    assert json.loads(first)["epsilon"] == 1 and second == "" and len(charges(shards)) == 1


def test_ranks_wait_for_rank_0_beyond_the_networks_timeout():
    assert on_ranks(2, wait_for_rank_0) == [0, 0]


def test_slurm_starts_one_torchrun_on_each_node(tmp_path):
    stubs = {
        "scontrol": "printf 'node-a\\nnode-b\\n'",
        "srun": 'shift; for node in 0 1; do SLURM_NODEID=$node "$@"; done',
        "torchrun": 'printf "%s|" "$@"; echo',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "node-[a-b]", "SLURM_NNODES": "2", "SLURM_JOB_ID": "123456"}
    lines = output(launched("slurm.sbatch", "my shards", "$(out)", stubs=str(tmp_path), **job)).splitlines()
    assert len(lines) == 2
    for node, line in enumerate(lines):
        assert line.startswith(f"--nnodes|2|--node-rank|{node}|--master-addr|node-a|--master-port|23456|")
        assert "|-m|vpntk_dist|embed|my shards|--out|$(out)|" in line
