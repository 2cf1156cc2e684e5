import json

import pytest

from vpntk_dist.commands.bench.scaling import FEW, Run, summary
from vpntk_dist.commands.cli import as_text


def test_a_profile_of_the_kernels_holds_their_operations_and_its_tables_have_units(vpntk, tmp_path):
    result = vpntk("bench", "--out", tmp_path, "--quick", "--profile", "--only", "kernel")
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    parts = {f"kernel: {row['op']}" for row in result["kernel"]}
    assert parts <= names and any(name.startswith("aten::") for name in names)
    assert {row["part"] for row in result["operations"]} == parts
    assert all(row["calls"] > 0 and row["cpu_ms"] > 0 for row in result["operations"])
    assert "samples/s" in as_text({"kernel": result["kernel"]})


def test_the_descent_stands_beside_its_limit(vpntk, tmp_path):
    (row,) = vpntk("bench", "--out", tmp_path, "--quick", "--only", "descent")["descent"]
    assert row["ratio"] == pytest.approx(row["step_ms"] / row["limit_ms"]) and row["images"] == 2


def test_scaling_runs_each_command_on_two_ranks(vpntk, tmp_path):
    rows = vpntk("bench", "--out", tmp_path, "--quick", "--only", "scaling")["scaling"]["commands"]
    assert [row["command"] for row in rows] == ["pack", "embed", "sample", "predict"]
    assert all(row["rank_1_s"] > 0 and row["balance"] >= 1 and 0 <= row["serial_share"] <= 1 for row in rows)
    assert (tmp_path / "bench.png").exists()


@pytest.mark.parametrize(
    ("few", "shared", "expected"),
    [
        (Run([0, 0], 0), Run([5, 5], 0), {"balance": 1, "serial_share": 0, "serial_ms_per_image": 0}),
        (Run([0, 0], 0), Run([6, 4], 2), {"balance": 1.5, "serial_share": 0.2, "serial_ms_per_image": 2}),
        (Run([2, 0], 2), Run([6, 4], 2), {"fixed_s": 2 - FEW * 0.008, "ms_per_image": 8, "serial_ms_per_image": 0}),
        (Run([0, 0], 0), Run([10, 10], 0), {"balance": 1, "serial_share": 1}),
    ],
    ids=["all-shared", "rank-0-for-each-image", "rank-0-once", "repeated-on-each-rank"],
)
def test_the_serial_share_of_ten_seconds(few, shared, expected):
    row = summary("embed", FEW + 1000, few, Run([10, 0], 10), shared)
    assert {key: row[key] for key in expected} == pytest.approx(expected)
