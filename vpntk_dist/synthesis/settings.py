"""The settings of one fit, with the prompt's defaults filled in."""

from dataclasses import dataclass, replace

from vpntk_dist.api.fit import FitOptions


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

    def overridden(self, options: FitOptions) -> "Settings":
        """With each value that the user gave."""
        given = {name: value for name, value in options.keywords().items() if value is not None}
        return replace(self, **{name: given[name] for name in vars(self) if name in given})
