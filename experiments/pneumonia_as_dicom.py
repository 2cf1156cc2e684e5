"""Save PneumoniaMNIST as a hospital would export it, for docs/tutorial/hospital.md: DICOM files and a spreadsheet.

    python experiments/pneumonia_as_dicom.py pneumoniamnist.npz export

The images and labels are those of Kermany et al., as MedMNIST (Yang et al.) reduced them. The set names no patients,
so each image gets a made-up one.
"""

import argparse
from pathlib import Path

import numpy as np
import openpyxl
import pydicom
from pydicom import uid

DIAGNOSES = ("normal", "pneumonia")


def save_radiograph(path: Path, pixels: np.ndarray, patient: str) -> None:
    """As many X-ray units do: 12 bits, white at zero, with a window."""
    tags = pydicom.Dataset()
    tags.SOPClassUID = uid.ComputedRadiographyImageStorage
    tags.Modality = "CR"
    tags.PatientID = patient
    tags.set_pixel_data(4095 - np.rint(pixels / 255 * 4095).astype(np.uint16), "MONOCHROME1", 12)
    tags.WindowCenter = 2048
    tags.WindowWidth = 4096
    tags.save_as(path, enforce_file_format=True)


def export(npz: Path, out: Path) -> None:
    (out / "dicom").mkdir(parents=True)
    book = openpyxl.Workbook()
    book.active.append(["Accession", "Diagnosis", "Set"])
    with np.load(npz) as arrays:
        for split in ("train", "val", "test"):
            for pixels, label in zip(arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel(), strict=True):
                accession = f"CR{book.active.max_row:06d}"
                save_radiograph(out / "dicom" / f"{accession}.dcm", pixels, f"MADE-UP-{accession}")
                book.active.append([accession, DIAGNOSES[label], split])
    book.save(out / "cases.xlsx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("npz", type=Path)
    parser.add_argument("out", type=Path)
    export(**vars(parser.parse_args()))
