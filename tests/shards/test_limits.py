import os
import struct
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import pytest

from shards.made_up import lay_out, png
from vpntk_shards import ShardError, decode_square, index, pack

# Allows 64 MiB more address space than the imports took: far less than any of these inputs would need.
UNDER_A_CAP = """
import pathlib, resource, sys
import vpntk_shards
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
try:
    vpntk_shards.pack(sys.argv[1], sys.argv[2])
except vpntk_shards.ShardError as error:
    print(error)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")


def refusal(source, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, source, tmp_path / "out"], capture_output=True, text=True
    )
    assert result.stderr == "" and not (tmp_path / "out").exists()
    return result.stdout


def black_png(side, rows):
    """A 1-bit PNG that claims to be `side` pixels square."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    return png(0)[:8] + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(rows * (side // 8 + 1)))) + chunk(b"IEND")


@pytest.mark.parametrize("side", [10_000, 100_000])
def test_too_many_pixels(tmp_path, side):
    assert "80,000,000" in refusal(lay_out(tmp_path / "source", {"a/x.png": black_png(side, rows=1)}), tmp_path)


def test_a_valid_image_past_the_limit_is_not_decoded():
    assert decode_square(black_png(800, rows=800), 8).shape == (8, 8, 3)
    assert decode_square(black_png(9000, rows=9000), 8) is None


def test_too_large_a_file(tmp_path):
    source = lay_out(tmp_path / "source", ["a/x.png"])
    os.truncate(source / "a/x.png", 2**31)
    assert "the limit is 256 MiB" in refusal(source, tmp_path)


def test_too_many_classes(tmp_path):
    np.savez(tmp_path / "a.npz", train_images=np.zeros((1, 8, 8), np.uint8), train_labels=[10**12])
    assert "classes, and the limit is 10,000" in refusal(tmp_path / "a.npz", tmp_path)


def test_too_many_tars(tmp_path):
    assert "more than 1,000,000 tars" in refusal(tmp_path / "{0..999999999}.tar", tmp_path)


def test_too_large_a_tar_header(tmp_path):
    header = tarfile.TarInfo("pax")
    header.type = tarfile.XHDTYPE
    header.size = 2**31
    source = lay_out(tmp_path / "source", {"a.tar": header.tobuf(tarfile.USTAR_FORMAT)})
    os.truncate(source / "a.tar", 2**32)
    for command in (pack, index):
        with pytest.raises(ShardError, match=r"A header in .* the limit is 1 MiB"):
            command(source, tmp_path / "out", classes=["a"])


def test_too_long_a_class_name(tmp_path):
    with pytest.raises(ShardError, match="too long to be a synthetic set's folder"):
        pack(lay_out(tmp_path / "source", ["a/0.png"]), tmp_path / "out", classes=["a", "?" * 90])


@pytest.mark.parametrize("name", ["a.tar", "a.parquet", "a.npz", "metadata.csv", "metadata.xlsx"])
def test_a_pipe_is_not_waited_for(tmp_path, name):
    source = lay_out(tmp_path / "source", ["0.png"])
    os.mkfifo(source / name)
    with pytest.raises(ShardError, match="is a pipe"):
        pack(source / name if name == "a.npz" else source, tmp_path / "out")
    if name == "a.tar":
        with pytest.raises(ShardError, match="is a pipe"):
            index(source, tmp_path / "out", classes=["a"])
