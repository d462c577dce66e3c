import gzip
from dataclasses import replace

import datasets
import numpy as np
import pytest

from fp8train.config.schema import MLPConfig
from fp8train.data.images import Images
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from fp8train.training.objectives import objective_of

PIXELS = np.arange(6 * 4, dtype=np.uint8).reshape(6, 2, 2)
LABELS = np.uint8([0, 1, 2, 0, 1, 2])
ROWS = [[*image.ravel(), label] for image, label in zip(PIXELS, LABELS, strict=True)]
MODEL = MLPConfig("mlp", layers=1, width=8, features=4, classes=3)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(PIXELS))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "raw/T10K-Images.idx3-ubyte.GZ").write_bytes(gzip.compress(idx(PIXELS[:3])))
    (tmp_path / "raw/test_labels.idx").write_bytes(idx(LABELS[:3]))
    return tmp_path


def test_an_epoch_takes_each_image_once_with_its_label(folder):
    images = Images(str(folder), MODEL, seed=0)
    rows, position = images.batch(images.start(), 6)
    assert sorted(rows.tolist()) == ROWS
    assert not np.array_equal(rows, images.batch(position, 6)[0])
    assert [real.tolist() for _, real in images.whole_split("test", 2)] == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("images-idx3", idx(PIXELS)[:-1], "is cut short"),
        ("images-idx3", idx(PIXELS)[:9], "within its header"),
        ("images-idx3", gzip.compress(idx(PIXELS))[:-10], "cannot read"),
        ("images-idx3", idx(PIXELS) + b"x", "longer than its header says"),
        ("images-idx3", idx(LABELS), "not an IDX file of images"),
        ("images-idx3", b"\0\0\x08\x03" + b"\xff" * 12, "at most 4 GiB"),
        ("images-idx3", idx(PIXELS[:, :1]), "Pass model.features=2"),
        ("labels-idx1", b"<html>", "not an IDX file of labels"),
        ("labels-idx1", idx(LABELS[:5]), "has 6 images, but"),
        ("labels-idx1", idx(LABELS + 1), "Raise model.classes"),
        ("labels-idx1", None, "no file like train-labels-idx1-ubyte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(folder, name, content, cause):
    path = folder / f"train-{name}-ubyte"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        Images(str(folder), MODEL, seed=0)


def test_by_default_mnist_comes_from_the_hub(monkeypatch):
    asked = []

    def load_dataset(name, split):
        asked.append((name, split))
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(3))
        return datasets.Dataset.from_dict({"image": list(PIXELS), "label": LABELS}, features)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    config = replace(load_config(["model=mlp"]), model=MODEL)
    assert objective_of(config).open(None)[0].splits["train"].tolist() == ROWS
    assert asked == [("ylecun/mnist", "train"), ("ylecun/mnist", "test")]
