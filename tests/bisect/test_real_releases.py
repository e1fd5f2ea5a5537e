import pytest

from tests.helpers import releases
from tests.helpers.cli import dayzero

pytestmark = pytest.mark.upstream


@pytest.fixture(autouse=True)
def every_release_hash_checked(real_releases):
    for release in ("0.5.15.post1", "0.5.16"):
        releases.sglang_wheel(release)
        releases.CONTEXT.cache.remember("wheel", releases.release_key(release), vars(releases.WHEELS[release]))


@pytest.mark.long
def test_the_proof_finds_the_release_that_fixed_the_kernels_include():
    report = dayzero("bisect", "--good", "0.5.17", "--bad", "0.5.14", "--proof", "0001", "--json").json
    assert report["first_good"] == "0.5.15" and "cuda_runtime.h" in report["trials"][1]["detail"]


@pytest.mark.long
def test_a_command_finds_the_release_that_moved_the_kernel_folder_with_our_patches_carried_along():
    test = "test -f $DAYZERO_SGLANG_DIR/python/sglang/jit_kernel/csrc/elementwise/fused_metadata_copy.cuh"
    report = dayzero("bisect", "--good", "0.5.14", "--bad", "0.5.17", "--no-image", "--run", test, "--json").json
    assert (report["first_bad"], report["culprits"][0]["kind"]) == ("0.5.17", "release")
    assert "0001-guard-cuda-include.patch is retired" in report["trials"][1]["notes"][0]
    assert "DAYZERO_AITER_DIR is empty" in report["notes"][0]
