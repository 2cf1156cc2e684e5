"""The state of an unfinished fit. It names no engine and no rank, so any of them can go on from it."""

from pathlib import Path

import torch

from vpntk_dist.common.tensors import prefixed, read_tensors, under, write_tensors
from vpntk_dist.engine.training import Trainer


class Checkpoint:
    def __init__(self, out: Path, key: str, trainer: Trainer) -> None:
        """`key` covers the release and the settings, so that another fit's state is never taken up."""
        out = out.resolve()
        self.path, self.trainer = out.with_name(f".{out.name}.checkpoint-{key}.safetensors"), trainer

    def save(self, losses: list[float]) -> None:
        state = self.trainer.engine.state() | prefixed("objective", self.trainer.objective.state_dict())

        def write() -> None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(self.path, state | {"losses": torch.tensor(losses, dtype=torch.float64)})

        self.trainer.ranks.main(write)

    def resume(self) -> list[float]:
        """Restore the state, if there is one, and return the loss of each step taken so far."""
        state = self.trainer.ranks.main(lambda: read_tensors(self.path) if self.path.exists() else None)
        if state is None:
            return []
        self.trainer.engine.restore(state, len(state["losses"]))
        self.trainer.objective.load_state_dict(under("objective", state))
        return state["losses"].tolist()

    def remove(self) -> None:
        self.trainer.ranks.main(lambda: self.path.unlink(missing_ok=True))
