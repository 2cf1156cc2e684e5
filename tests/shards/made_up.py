"""Made-up images, label files and tars."""

import io
import tarfile

import numpy as np
from PIL import Image

from vpntk_shards import decode_square, open_shards, shard_hashes

ATTRIBUTES = ["Black_Hair", "Blond_Hair", "Brown_Hair", "Male", "Wearing_Hat"]
# Hair: 3 black, 1 blond, 2 brown, one with no colour and one with two. Gender: 5 female, 3 male.
FLAGS = ["10010", "10000", "01001", "00110", "00000", "11000", "10010", "00100"]
PARTITION = [0, 0, 0, 0, 0, 1, 2, 2]
IDENTITIES = [7, 7, 7, 3, 4, 5, 6, 6]


def pixels(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def png(seed):
    return encoded(pixels(seed))


def lay_out(root, files):
    """Write {relative path: bytes or text}. A list of paths gets the images png(0), png(1) and so on."""
    if not isinstance(files, dict):
        files = {name: png(seed) for seed, name in enumerate(files)}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar(members, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def members(numbers, prefix=""):
    return [pair for n in numbers for pair in ((f"{prefix}{n}.png", png(n)), (f"{prefix}{n}.cls", b"%d\n" % (n % 2)))]


def read_all(location):
    shards = open_shards(location)
    return [sample for block in range(len(shards.blocks)) for sample in shards.read(block)]


def shown(location):
    """Each packed image, as a model sees it."""
    return [decode_square(sample.data, 64) for sample in read_all(location)]


def dicom(values, bits=None, form="MONOCHROME2", syntax=None, encode=None, preamble=True, **tags):
    """A DICOM file. With `encode`, that function compresses the frame; otherwise pydicom does."""
    import pydicom

    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    data.PatientID, data.PatientName = "SECRET-1", "Secret^Name"
    data.set_pixel_data(values, form, bits or 8 * values.itemsize, generate_instance_uid=False)
    for name, value in tags.items():
        data.add(value) if isinstance(value, pydicom.DataElement) else setattr(data, name, value)
    if encode:
        data.PixelData = pydicom.encaps.encapsulate([encode(values)])
        data["PixelData"].VR, data.file_meta.TransferSyntaxUID = "OB", syntax
    elif syntax:
        data.compress(syntax)
    buffer = io.BytesIO()
    if not preamble:
        del data.file_meta
    data.save_as(buffer, enforce_file_format=preamble, implicit_vr=None if preamble else True)
    return buffer.getvalue()


def contents(location):
    """The class name of each packed image, by its bytes."""
    classes = open_shards(location).manifest.classes
    return {sample.data: classes[sample.label] for sample in read_all(location)}


def pictures(location):
    return set(shard_hashes(open_shards(location)).content.tolist())
