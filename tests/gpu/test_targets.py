from vpntk_dist.commands.bench.targets import targets


def row(d, auto, compiled):
    return {"op": "forward", "dtype": "bf16", "d": d, "samples_per_s": {"auto": auto, "compiled": compiled}}


def test_a_target_is_judged_by_its_worst_row_and_never_met_unmeasured():
    kernel = [row(512, 20, 10), row(512, 14, 10), row(12_288, 12, 10)]
    descent = [{"ratio": 1.1}, {"ratio": 1.3}]
    found = {
        row["figure"]: (row["measured"], row["verdict"]) for row in targets({"kernel": kernel, "descent": descent})
    }
    assert found.pop("kernel / compiled, d = 512") == (1.4, "MISSED")
    assert found.pop("kernel / compiled, d = 12,288") == (1.2, "met")
    assert found.pop("descent's time / its limit") == (1.3, "MISSED")
    assert set(found.values()) == {(None, "unmeasured")}
