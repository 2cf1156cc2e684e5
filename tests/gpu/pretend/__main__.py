"""`python -m gpu.pretend FOLDER [CASE …]` writes FOLDER/cases.json: each case's findings, or its traceback."""

import json
import sys
import traceback
from pathlib import Path

import torch

from gpu.pretend import device, driver
from gpu.pretend.cases import all_cases

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.set_num_threads(1)
cases = all_cases(folder)
driver.install(folder)
card = device.install()
findings = {}
for name in sys.argv[2:] or cases:
    driver.launches.clear()
    try:
        findings[name] = {**cases[name](card), "launches": dict(driver.launches)}
    except Exception:
        findings[name] = {"error": traceback.format_exc()}
    print(name, findings[name].get("error") or findings[name], flush=True)
(folder / "cases.json").write_text(json.dumps(findings))
