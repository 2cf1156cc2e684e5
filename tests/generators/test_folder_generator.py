import pytest
import torch
from PIL import Image

from vpntk_dist.common.errors import UserError


def write(folder, levels):
    """Grey images that are known by their level. Some are smaller than the generator's size and some larger."""
    for name, level in levels.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (level // 2, level), level).save(folder / name)


def levels(images):
    return (images.mean(dim=(1, 2, 3)) * 255).round().int().tolist()


def test_class_folders_are_conditional(tmp_path, load, draw):
    write(tmp_path, {"dog/a.png": 30, "cat/a.png": 10, "cat/young/b.png": 20})
    generator = load(f"folder:{tmp_path}")
    images = draw(generator, [0, 1] * 20)
    assert generator.classes == 2 and images.shape[3] == 8
    assert set(levels(images[::2])) == {10, 20} and set(levels(images[1::2])) == {30}
    assert torch.equal(images, draw(load(tmp_path), [0, 1] * 20))
    assert len(draw(generator, [])) == 0


@pytest.mark.parametrize("names", [("a.png", "b.png"), ("all/a.png", "all/b.png"), ("a.png", "more/b.png")])
def test_other_layouts_ignore_labels(tmp_path, load, draw, names):
    write(tmp_path, dict(zip(names, (10, 20), strict=True)))
    generator = load(tmp_path)
    assert generator.classes is None
    assert set(levels(draw(generator, list(range(30))))) == {10, 20}


def test_unreadable_files_are_skipped_and_named(tmp_path, load, draw, caplog):
    write(tmp_path, {"cat/a.png": 10, "dog/a.png": 30})
    (tmp_path / "cat/torn.png").write_bytes(b"not an image")
    generator = load(tmp_path)
    assert set(levels(draw(generator, [0] * 20))) == {10}
    assert "torn.png" in caplog.text
    (tmp_path / "dog/a.png").unlink()
    with pytest.raises(UserError, match=r"None of the images in .*dog"):
        draw(generator, [1])


def test_missing_or_empty_folder(tmp_path, load):
    with pytest.raises(UserError, match="does not exist"):
        load(f"folder:{tmp_path}/absent")
    with pytest.raises(UserError, match="no images"):
        load(tmp_path)


def test_a_survey_holds_each_readable_file_once(load, tmp_path):
    for number in range(70):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    (tmp_path / "a" / "broken.png").write_bytes(b"no image")

    def survey(count):
        images = torch.cat(list(load(tmp_path).survey(count, torch.Generator().manual_seed(0))))
        return images[:, 0, 0, 0].mul(255).round().tolist()

    assert sorted(survey(1000)) == list(range(70))
    assert survey(66) == survey(1000)[:65]  # The broken file is among them.
