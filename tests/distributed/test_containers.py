"""The Dockerfile and the Kubernetes job, as far as they can be checked without Docker or a cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from vpntk_dist.commands.parser import make_parser

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "launch/Dockerfile"
MANIFESTS = ROOT / "launch/kubernetes.yaml"


@pytest.mark.parametrize("words", [["hadolint", DOCKERFILE], ["kubernetes-validate", "--strict", MANIFESTS]])
def test_the_linters_pass(words):
    result = subprocess.run([Path(sys.executable).with_name(words[0]), *words[1:]], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_image_copies_only_what_exists_and_is_sent_to_the_builder():
    sent = re.findall(r"^!([^/\n]+)", DOCKERFILE.with_suffix(".dockerignore").read_text(), re.MULTILINE)
    copied = [
        name for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE.read_text(), re.MULTILINE) for name in line.split()
    ]
    assert sorted(copied) == sorted(sent) and all((ROOT / name).exists() for name in copied)


def test_a_pod_starts_torchrun_as_one_node_of_the_job(tmp_path):
    service, _, job = yaml.safe_load_all(MANIFESTS.read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    variables = {variable["name"]: variable.get("value", "1") for variable in container["env"]}
    script = ROOT / Path(container["command"][0]).relative_to("/opt/vpntk")
    environment = variables | {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    line = subprocess.check_output([script, *container["args"]], env=environment, text=True)
    nodes, head = job["spec"]["completions"], f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert line.startswith(f"--nnodes {nodes} --node-rank 1 --master-addr {head} --master-port 29500 ")
    assert (job["spec"]["parallelism"], pod["subdomain"]) == (nodes, service["metadata"]["name"])
    assert make_parser().parse_args(line.partition("-m vpntk_dist ")[2].split()).command == "run"
