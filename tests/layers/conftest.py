import pytest

from tests.helpers.images import make_layout
from tests.helpers.python_base import SETTINGS, python_layer
from tests.helpers.toy import base_layer


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder of wheels, as pip's only source."""
    (folder := tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.fixture
def toy(toy, index):
    """The toy recipe, on a base with a Python. `toy.on(LAYER, …)` puts more layers on that base."""

    def on(*layers):
        toy.bases += 1
        toy.base = make_layout(
            toy.folder / f"base-{toy.bases}", [python_layer(), base_layer(), *layers], settings=SETTINGS
        )
        toy.set(base={"image": toy.base})

    toy.bases, toy.on = 0, on
    on()
    return toy
