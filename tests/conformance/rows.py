"""MXNet's recorded answers, and how their conventions map to ours. See data/README.md."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from tests.support import stored_as

DATA = Path(__file__).parent / "data"


def read_rows(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


@cache
def _arrays():
    with np.load(DATA / "values.npz") as archive:
        return dict(archive)


def array(key):
    return _arrays()[key].copy()


def inputs_of(row):
    return [stored_as(array(each["key"]), each["stype"]) for each in row["inputs"]]


def attributes_of(row):
    attributes = dict(row["attrs"])
    if row["op"].endswith("BatchNorm"):
        attributes.setdefault("fix_gamma", True)
        if row.get("train"):
            attributes["training"] = True
    if attributes.get("axis") == []:
        attributes["axis"] = None
    return attributes
