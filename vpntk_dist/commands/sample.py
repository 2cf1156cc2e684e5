"""`sample`: from a trained prompt to a synthetic set."""

from functools import partial
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.fit import reopen
from vpntk_dist.commands.sample_settings import LEAST_EFFORT, SampleOptions, SampleResult, SampleSettings
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest, require_new
from vpntk_dist.engine.drawing.card import Custodian
from vpntk_dist.engine.drawing.draft import Draft
from vpntk_dist.engine.drawing.sampling import Sampler, write_set
from vpntk_dist.engine.drawing.set_formats import set_format
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.prompts import Context, load_prompt
from vpntk_dist.generators import nearness
from vpntk_shards import class_columns


@command(SampleSettings)
def sample(settings: SampleSettings) -> SampleResult:
    """Write synthetic samples, with the classes in their noisy proportions unless others are asked for.

    It spends no privacy. With the same seed they repeat, on any number of ranks. The same call resumes an
    interrupted one.
    """
    ranks = Ranks.join()
    out = Path(settings.out)
    ranks.main(lambda: require_new(out))
    model = ranks.each(lambda: Model.load(settings.model))
    ranks.each(lambda: check_sample(settings, model.description["prompt"]))
    bank = model.prompt.bank_images()
    measures = {} if bank is None else {"bank_nearness": partial(nearness, bank=bank.cpu())}
    form = set_format(model, settings.format, settings.count, settings.size, **measures)
    form.custodian = Custodian(**settings.custodian())
    with ranks.monitor(out, settings.tensorboard, settings.trace(out)) as monitor:
        sampler = open_sampler(model, settings, ranks)
        class_counts = sampler.class_sizes().tolist()
        form.origin |= {"class_counts": class_counts} | ({"effort": settings.effort} if model.prompt.has_effort else {})
        chosen = [class_counts, sampler.seed, settings.format, settings.effort, form.size]
        # Another kind of device draws other noise from a seed.
        key = digest([model.description, chosen, settings.generator, ranks.device.type, sampler.block_size])
        ranks.agree([model.description, chosen, sampler.block_size])
        write_set(sampler, form, Draft(out, ranks.broadcast(key)), ranks)
    found = ranks.main(lambda: {name: form.origin[name] for name in measures}) | monitor.findings
    found["class_counts"] = dict(zip(form.classes, class_counts, strict=True))
    return SampleResult(synthetic=str(out), output=model.prompt.output, count=settings.count, **found)


def check_sample(options: SampleOptions, prompt: str) -> None:
    """Refuse the options that the prompt of that name has no use for."""
    kind = load_prompt(prompt)
    if kind.output == "features" and options.format == "folders":
        raise UserError("This model yields feature vectors, which have no class folders. Leave --format out.")
    if options.effort != 1 and not kind.has_effort:
        raise UserError(
            f"The prompt {prompt!r} draws each sample in one pass, so --effort would change nothing. Leave it out."
        )


def least_effort(prompt: str) -> float:
    """For trying the prompt of that name, when the samples do not matter."""
    return LEAST_EFFORT if load_prompt(prompt).has_effort else 1


def open_sampler(model: Model, settings: SampleSettings, ranks: Ranks) -> Sampler:
    proportions = _proportions(model, settings)
    # Other classes on the same noise would repeat many samples of the plain set.
    is_plain = not settings.balanced and settings.classes is None
    seed = settings.seed if is_plain else seeds.derive("classes", settings.seed, proportions)
    prompt = model.prompt.to(ranks.device)
    if settings.size:
        prompt.draw_at(settings.size)
    ranks.each(lambda: prompt.attach(settings.generator, ranks.device))
    if prompt.needs_release:
        release = ranks.each(lambda: model.read_release(Path(settings.model)))
        feature_map = reopen(release, settings, settings.extractor, ranks, rough=True)
        ranks.each(lambda: prompt.prepare(Context(release, feature_map, model.settings, ranks, settings.generator)))
    return Sampler(prompt, proportions, settings.count, seed, settings.effort, ranks.device, settings.size)


def _proportions(model: Model, settings: SampleSettings) -> list[float]:
    """A class is chosen by its name. One that was packed `--by` a column is also chosen by its label alone."""
    classes = model.description["release"]["classes"]
    proportions = [1.0] * len(classes) if settings.balanced else model.description["proportions"]
    if settings.classes is None:
        return proportions
    labels = class_columns(classes).get("label", classes)
    unknown = [name for name in settings.classes if name not in classes and name not in labels]
    if unknown or not settings.classes:
        fault = f"This model has no class {unknown[0]!r}" if unknown else "--classes is empty"
        raise UserError(f"{fault}. Choose among {', '.join(map(repr, dict.fromkeys(labels)))}.")
    rows = zip(proportions, classes, labels, strict=True)
    return [share if name in settings.classes or label in settings.classes else 0.0 for share, name, label in rows]
