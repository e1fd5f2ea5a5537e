"""How aiter's tuners are started inside an image."""

import json
import sys

import pytest

from builder.tune import run_tuner
from tests.helpers.repos import write_files
from tests.helpers.tools import sh

pytestmark = pytest.mark.quick

# Its last lines are as in aiter's gemm_moe_tune.py.
TUNER = """
import sys
from beside_it import AITER_ROOT_DIR
print(*sys.argv[1:])
profile_file = f"{AITER_ROOT_DIR}/aiter/configs/profile_fmoe.csv"
open(profile_file, "w").close()
"""


@pytest.mark.parametrize(("base", "limit"), [('add_argument("--timeout")', " --timeout 3600"), ("", "")])
def test_a_tuner_gets_a_limit_if_it_takes_one_and_writes_nothing_into_the_image(tmp_path, base, limit):
    image = {"aiter/__init__.py": "", "aiter/utility/base_tuner.py": base, "csrc/tune.py": TUNER}
    write_files(tmp_path / "image", {**image, "csrc/beside_it.py": "AITER_ROOT_DIR = '/read-only'"})
    tuners = json.dumps([["csrc/absent.py"], ["csrc/tune.py", "--own"]])
    said = sh(
        sys.executable, run_tuner.__file__, tuners, "-i", "x", cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}/image"}
    )
    assert said.strip() == f"--own -i x{limit}" and (tmp_path / "profile_fmoe.csv").is_file()
