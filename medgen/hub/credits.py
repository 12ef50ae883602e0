"""Who made the public data sets and base weights, and what their licences allow."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple


class Credit(NamedTuple):
    id: str  # in a card's metadata
    title: str
    makers: str
    terms: str
    licence: str  # the Hub's name for what a model trained on it may carry


RESEARCH_ONLY = "other"
_STRICTEST_FIRST = (RESEARCH_ONLY, "unknown", "cc-by-4.0", "apache-2.0")

# A key matches whole words of a data set's name, run together in lower case.
_DATASETS = {
    "syntheticphantoms": Credit("medgen-phantoms", "Synthetic phantoms", "drawn by medgen", "Apache-2.0", "apache-2.0"),
    "vqarad": Credit("flaviagiammarino/vqa-rad", "VQA-RAD", "Lau et al. 2018", "CC0", "apache-2.0"),
    "slake": Credit("slake", "SLAKE", "Liu et al. 2021", "CC BY 4.0", "cc-by-4.0"),
    "vqamed2019|2019vqamed": Credit(
        "vqa-med-2019", "VQA-Med 2019", "ImageCLEF, Ben Abacha et al.", "CC BY 4.0", "cc-by-4.0"
    ),
    "medvqagi": Credit("medvqa-gi-2023", "MEDVQA-GI 2023", "Simula and ImageCLEF", "research use only", RESEARCH_ONLY),
    "kvasirseg": Credit("kvasir-seg", "Kvasir-SEG", "Jha et al. 2020", "research and education only", RESEARCH_ONLY),
    "kvasirvqa": Credit(
        "SimulaMet-HOST/Kvasir-VQA",
        "Kvasir-VQA",
        "Gautam et al. 2024",
        "CC BY-NC 4.0, research use only",
        RESEARCH_ONLY,
    ),
    "pathvqa": Credit(
        "flaviagiammarino/path-vqa",
        "PathVQA",
        "He et al. 2020",
        "images belong to their publishers, so research only",
        RESEARCH_ONLY,
    ),
    "cvcclinicdb": Credit(
        "cvc-clinicdb", "CVC-ClinicDB", "Bernal et al. 2015", "research and education only", RESEARCH_ONLY
    ),
    "nihchestxray|chestxray14": Credit(
        "nih-chest-xray",
        "NIH ChestX-ray",
        "NIH Clinical Center, Wang et al. 2017",
        "asks for credit, terms not confirmed",
        "unknown",
    ),
    "kermany": Credit("kermany-chest-xray", "Kermany chest X-rays", "Kermany et al. 2018", "CC BY 4.0", "cc-by-4.0"),
    "busi": Credit("busi", "BUSI", "Al-Dhabyani et al. 2020", "terms not confirmed", "unknown"),
}


class Base(NamedTuple):
    credit: str
    licence: str = "apache-2.0"  # as in `Credit`


BASE_WEIGHTS = {
    "Salesforce/blip-vqa-base": Base("BLIP, Li et al. 2022, BSD-3-Clause"),
    "facebook/dinov2-small": Base("DINOv2, Oquab et al. 2023, Apache-2.0"),
    "sentence-transformers/all-MiniLM-L6-v2": Base("Sentence Transformers' MiniLM, Apache-2.0"),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Base("SmolVLM, Hugging Face, Apache-2.0"),
    "nvidia/mit-b0": Base("SegFormer, Xie et al. 2021, research use only", RESEARCH_ONLY),
}


def dataset_credit(name: str) -> Credit | None:
    """The public data set that a folder or Hub repository of this name holds."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    runs = {"".join(words[start:stop]).lower() for start, stop in combinations(range(len(words) + 1), 2)}
    return next((credit for keys, credit in _DATASETS.items() if runs.intersection(keys.split("|"))), None)


def licence(datasets: Sequence[str], bases: Sequence[str] = ()) -> str:
    """The strictest licence among the named data sets and base weights. Any that is not listed has an unknown one."""
    found = [credit.licence if (credit := dataset_credit(name)) else "unknown" for name in datasets] or ["unknown"]
    found += [BASE_WEIGHTS[name].licence if name in BASE_WEIGHTS else "unknown" for name in bases]
    return min(found, key=_STRICTEST_FIRST.index)
