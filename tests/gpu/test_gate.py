"""`pytest -m gpu`: the gate on the latest build of the default recipe, or on DAYZERO_TEST_IMAGE."""

import os

import pytest

from builder.runners.gpus import amd_gpus
from tests.helpers.cli import dayzero
from tests.helpers.tools import PROJECT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not amd_gpus(), reason="not run: this machine has no AMD GPU")]


@pytest.fixture
def isolated():
    """These tests want the user's own cache, engine and models."""


@pytest.mark.parametrize("level", [["--quick"], []], ids=["quick", "full"])
def test_the_gate_passes(level):
    image = ["--image", os.environ["DAYZERO_TEST_IMAGE"]] if "DAYZERO_TEST_IMAGE" in os.environ else []
    assert dayzero("smoke", *level, *image, "--workspace", PROJECT, "--json").json["verdict"] == "pass"
