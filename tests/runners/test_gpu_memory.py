import pytest

from builder.runners.gpu_memory import busy_gpus_command
from builder.runners.nodes import run_here
from tests.helpers.gpus import write_gpus

pytestmark = pytest.mark.quick

# Nine, so that the driver's node 10 must sort after its node 2.
USED = [0, 4, 10, 11, 90, 2, 2, 2, 50]


@pytest.mark.parametrize(
    ("count", "visible", "said"),
    [
        (3, {}, ""),
        (5, {}, "renderD152 is 11% full, renderD160 is 90% full"),
        (4, {"HIP_VISIBLE_DEVICES": "0,5,6,7"}, ""),
        (1, {"HIP_VISIBLE_DEVICES": "8,0"}, "renderD192 is 50% full"),
        (1, {"ROCR_VISIBLE_DEVICES": "0,4,5", "HIP_VISIBLE_DEVICES": "1"}, "renderD160 is 90% full"),
        (1, {"ROCR_VISIBLE_DEVICES": "GPU-0123456789abcdef"}, "unknown"),
        (1, {"HIP_VISIBLE_DEVICES": "$(echo 4)"}, "unknown"),
    ],
)
def test_only_the_jobs_own_gpus_count(amd_gpu, tmp_path, count, visible, said):
    write_gpus(tmp_path, USED)
    assert run_here(busy_gpus_command(count, visible)) == f"{said}\n"


def test_memory_that_cannot_be_read_is_not_taken_for_free(amd_gpu, tmp_path):
    write_gpus(tmp_path, [0, 0])
    (tmp_path / "drm/renderD136/device/mem_info_vram_used").unlink()
    assert run_here(busy_gpus_command(2, {})) == "unknown\n"
