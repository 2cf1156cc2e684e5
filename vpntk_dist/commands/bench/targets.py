"""The speed that vpntk aims for on a GPU, and a benchmark's figures as tables."""

from vpntk_dist.common.storage import Json

#: For the forward pass in bf16: by row length, the least speed beside the compiled closed form.
KERNEL = {512: 1.5, 12_288: 1.1}
#: The most that the descent may take, beside the extractors' bare passes.
DESCENT = 1.25


def targets(figures: Json) -> list[Json]:
    """`figures` is the result of `bench`. A target over several rows is judged by the worst."""

    def kernel(op: str, peer: str, d: int | None = None) -> float | None:
        rows = [r for r in figures.get("kernel", []) if r["op"].endswith(op) and d in (None, r["d"])]
        rates = [row["samples_per_s"] for row in rows if row["dtype"] == "bf16"]
        ratios = [_ratio(rate, "auto" if "auto" in rate else "triton", peer) for rate in rates]
        return None if None in ratios else min(filter(None, ratios), default=None)

    private = dict(figures.get("private_pass", {}).get("images_per_s", {}))
    if private:
        private["slower"] = min(private["decode_alone"], private["extractor_alone"])
    least = [
        *((f"kernel / compiled, d = {d:,}", ratio, kernel("forward", "compiled", d)) for d, ratio in KERNEL.items()),
        ("kernel / two_gemms", 0.8, kernel("forward", "two_gemms")),
        ("kernel / compiled, with backward", 1.5, kernel("forward+backward", "compiled")),
        ("layer statistics / compiled", 1.5, kernel("statistics", "compiled")),
        ("private pass / usual", 4, _ratio(private, "vpntk", "usual")),
        ("private pass / its slower half", 0.75, _ratio(private, "vpntk", "slower")),
        ("step of fit / eager", 5, _ratio(figures.get("fit", {}).get("steps_per_s", {}), "vpntk", "eager")),
    ]
    rows = [_row(name, f"≥ {bound}", found, found is not None and found >= bound) for name, bound, found in least]
    descent = max((row["ratio"] for row in figures.get("descent", [])), default=None)
    return [*rows, _row("descent's time / its limit", f"≤ {DESCENT}", descent, (descent or 0) <= DESCENT)]


def tables(figures: Json) -> dict[str, list[Json]]:
    kernel = [
        {k: v for k, v in r.items() if k != "samples_per_s"} | r["samples_per_s"] for r in figures.get("kernel", [])
    ]
    found = {
        "Kernels, samples/s": kernel,
        "Descent": figures.get("descent", []),
        "Private pass, images/s": [figures["private_pass"]["images_per_s"]] if "private_pass" in figures else [],
        "Fit, steps/s": [figures["fit"]["steps_per_s"]] if "fit" in figures else [],
        "Presets": figures.get("presets", []),
        "Tuning": [{"call": call, "choice": choice} for call, choice in figures.get("tuning", {}).items()],
    }
    return {name: rows for name, rows in found.items() if rows}


def _ratio(rates: Json, ours: str, peer: str) -> float | None:
    return rates[ours] / rates[peer] if rates.get(ours) and rates.get(peer) else None


def _row(name: str, bound: str, found: float | None, met: bool) -> Json:
    verdict = "unmeasured" if found is None else "met" if met else "MISSED"
    return {"figure": name, "target": bound, "measured": found and round(found, 2), "verdict": verdict}
