"""The dry run in an image with real sglang and Triton. hipcc is a stand-in that only writes its output."""

import sys

import pytest

from builder.oci.layer import gzip_stored
from builder.oci.layout import write_layout
from builder.oci.model import append_layer, digest_of
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from tests.e2e.serving_base import serving_base
from tests.helpers import checkpoints
from tests.helpers.cli import dayzero
from tests.helpers.images import Built, tar_of_folder
from tests.helpers.python_base import stage
from tests.helpers.tools import sh, write_program

pytestmark = [pytest.mark.upstream, pytest.mark.long]

WRITES_ITS_OUTPUT = '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done; echo code > "$2"\n'


def base_with_compilers(folder, labels, context):
    root = folder / "compilers"
    for_the_image = ["--no-deps", "--only-binary=:all:", "--python-version=3.10", "--target", root / "opt/compilers"]
    sh(sys.executable, "-m", "pip", "install", "-q", *for_the_image, "triton==3.7.0", "ninja==1.13.2")
    for program in ("opt/rocm/bin/hipcc", "opt/compilers/bin/c++"):
        write_program(root / program, WRITES_ITS_OUTPUT)
    tar = tar_of_folder(root)
    base = open_image(parse_reference(serving_base("0.5.14", folder)), context)
    env = {"PYTHONPATH": "/opt/compilers", "PATH": f"{base.environment['PATH']}:/opt/compilers/bin"}
    env["LD_LIBRARY_PATH"] = "/opt/venv/lib"  # ninja needs libstdc++
    image = append_layer(base, gzip_stored(tar), digest_of(tar), labels=labels, env=env, comment="compilers")
    write_layout(image, folder / "base", "base", context.progress)
    return f"oci:{folder}/base"


def test_the_kernels_of_glms_dry_run_are_baked_with_that_of_patch_0001(shipped, docker, tmp_path, context):
    (shipped / f"manifests/{docker.name}.toml").write_text(f"""
model = "{checkpoints.write_glm(tmp_path / "glm")}"
gpu = "gfx950"
sglang = {{ git = "https://github.com/sgl-project/sglang", release = "0.5.14" }}
aiter = {{ git = "https://github.com/ROCm/aiter", from_base = true }}
base.image = "{base_with_compilers(tmp_path, docker.labels, context)}"
env.SGLANG_USE_AITER = "1"
kernels.ahead_of_time = ["dry-run"]
profiles.deep = {{ tp = 8, speculation = {{ steps = 5, topk = 1, draft_tokens = 6 }} }}
""")
    report = dayzero("build", docker.name, "--no-proofs", "--no-dry-run", "--load", "--json").json
    counts = report["contents"]["kernels"]["counts"]
    assert counts["triton"] >= 5 and counts["tvm-ffi"] >= 1
    (folder,) = docker.run(
        report["loaded"],
        "sh",
        "-c",
        "ls /dayzero/kernels/tvm-ffi | while read n; do case $n in *copy_multi*) echo $n;; esac; done",
    ).split()
    assert folder.startswith("sgl_kernel_jit_fused_metadata_copy_multi_true_false_") and "__arch_9.5__" in folder
    built = Built(report["layout"])
    built.report = report
    assert "kernels may be missing" in stage(built, "kernels")  # this image has no aiter
