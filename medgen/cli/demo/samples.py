"""Images to click, for each shipped model. pydicom's are read from its own package."""

from pathlib import Path
from typing import NamedTuple

from pydicom.data import get_testdata_file

_FOLDER = Path(__file__).parent / "pictures"
_PYDICOM = "pydicom's test files, MIT licence"


class Sample(NamedTuple):
    name: str
    model: str
    path: Path
    credit: str


def _of_pydicom(name: str) -> Path:
    return Path(str(get_testdata_file(name, download=False)))


def find_samples() -> dict[str, Sample]:
    """By name. Some distributions of pydicom leave its test files out."""
    samples = [
        Sample("Abdominal MRI", "radiology", _of_pydicom("examples_overlay.dcm"), f"{_PYDICOM}; from GDCM"),
        Sample("Head CT", "radiology", _of_pydicom("J2K_pixelrep_mismatch.dcm"), _PYDICOM),
        Sample(
            "Synthetic polyp",
            "endoscopy",
            _FOLDER / "synthetic-polyp.jpg",
            "drawn by a program for medgen, Apache-2.0; it shows the controls, and nothing about real polyps",
        ),
        Sample(
            "Colon glands",
            "pathology",
            _FOLDER / "colon-glands.jpg",
            "immunohistochemistry by the Center for Microscopy And Molecular Imaging, from scikit-image; "
            "no known copyright restrictions",
        ),
    ]
    return {sample.name: sample for sample in samples if sample.path.is_file()}
