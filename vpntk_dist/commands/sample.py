"""`sample`: from a trained prompt to a synthetic set."""

from pathlib import Path

import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.sample_settings import SampleResult, SampleSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import require_new
from vpntk_dist.engine.model import Model
from vpntk_dist.engine.prompts import FeaturePrompt
from vpntk_dist.engine.sampling import generate, require_room_for, write_samples


@command(SampleSettings)
def sample(settings: SampleSettings) -> SampleResult:
    """Write synthetic samples, with the classes in their noisy proportions. It spends no privacy.

    With the same seed they repeat, on any number of ranks. Only a latent prompt needs its generator again.
    """
    ranks, out, count, seed, format = Ranks.join(), Path(settings.out), settings.count, settings.seed, settings.format
    ranks.main(lambda: require_new(out))
    source = ranks.each(lambda: Model.load(settings.model))
    prompt = source.prompt.to(ranks.device)
    if isinstance(prompt, FeaturePrompt) and format == "folders":
        raise UserError("This model yields feature vectors, which have no class folders. Leave --format out.")
    ranks.each(lambda: prompt.attach(settings.generator, ranks.device))
    if autoencoder := settings.autoencoder:
        ranks.each(lambda: prompt.use_autoencoder(autoencoder, ranks.device))
    ranks.agree([source.description, count, seed])
    ranks.main(lambda: require_room_for(source, out, count))
    chunks = generate(prompt, torch.tensor(source.description["proportions"], dtype=torch.float64), count, seed, ranks)

    def write() -> None:
        try:
            if ranks.is_main:
                write_samples(source, chunks, count, out, format)
        finally:  # Every rank takes part in every turn, also when rank 0 cannot write.
            for _ in chunks if ranks.size > 1 else ():
                pass

    ranks.each(write)
    return SampleResult(synthetic=str(out), output=prompt.output, count=count)
