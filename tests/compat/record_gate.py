"""Record an image of a release, and that release's reports on it and on the image of 378c4f1.

usage, in a checkout of the release: python - FOLDER < THIS_FILE
The release's own gate writes the reports. Only the GPU and the servers are replaced, by its own tests' stand-ins.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers.cli import dayzero
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.toy import Toy

folder, first_image = Path(sys.argv[1]).absolute(), Path("tests/compat/378c4f1/image").absolute()
with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patches:
    os.environ["DAYZERO_CACHE"] = f"{scratch}/cache"
    InstantGpu(patches)
    Toy(scratch).build("--out", folder / "image")
    for image, name in ((folder / "image", "smoke.json"), (first_image, "smoke-of-378c4f1.json")):
        dayzero("smoke", "--image", f"oci:{image}", "--out", f"{scratch}/out")
        shutil.copy(f"{scratch}/out/smoke.json", folder / name)
