"""The settings of one fit."""

from dataclasses import dataclass

from vpntk_dist.common.errors import UserError, require_choice, require_range

LOSSES = ("mmd", "cosine", "mixed")
OPTIMIZERS = ("adam", "sgd")


@dataclass(frozen=True)
class Settings:
    """Everything that the trained prompt depends on, besides the release. Each prompt has its own defaults."""

    steps: int
    #: Synthetic samples in one step, over all ranks. It is raised until each class has 2 in each part.
    batch_size: int
    lr: float
    loss: str = "mmd"
    optimizer: str = "adam"
    #: The scale of a shift prompt, and the weight of the penalty on a prompt's norm.
    kappa: float = 16.0
    alpha: float = 0.0
    seed: int = 0
    #: How many public images of each class are drawn from the generator, once.
    bank: int = 256
    #: With 2 parts, the squared distance is the product of two half-batches' errors, which has no bias. With 1 it
    #: is the plain square, which also rewards samples for being alike.
    parts: int = 1
    #: The steepness of the sigmoid that stands in for a ReLU's mask when an NTK view is differentiated.
    surrogate: float = 0.0
    #: Whether the learning rate falls to zero along half a cosine.
    decay: bool = False

    def __post_init__(self) -> None:
        require_range("--steps", self.steps, 0, 10**9)
        require_range("--batch-size", self.batch_size, 1, 2**24)
        require_range("--bank", self.bank, 2, 2**20)
        require_range("--alpha", self.alpha, 0)
        for flag, value in (("--lr", self.lr), ("--kappa", self.kappa)):
            if not 0 < value < float("inf"):
                raise UserError(f"{flag} must be a positive number, not {value}.")
        require_choice("--loss", self.loss, LOSSES)
        require_choice("--optimizer", self.optimizer, OPTIMIZERS)
