"""Faults of our own in real sglang, over the published aiter and the real Triton: each is found, and blamed rightly."""

import pytest

from tests.helpers import dry_runs, models, probe_model, releases
from tests.helpers.cli import dayzero
from tests.helpers.dry_runs import of_kind
from tests.helpers.repos import write_files

pytestmark = pytest.mark.upstream
# This aiter is older than this sglang, whose own use of it is left out.
WITHOUT_AITER = {"SGLANG_USE_AITER": "0"}


@pytest.fixture(scope="module")
def aiter(tmp_path_factory):
    return f'path = "{releases.unpacked_aiter(tmp_path_factory.mktemp("aiter"))}"'


@pytest.fixture
def audit(shipped, aiter, tmp_path, monkeypatch):
    for name, value in dry_runs.settings_for(tmp_path / "wheels", "0.5.14").items():
        monkeypatch.setenv(name, value)
    dry_runs.make_environment("0.5.14")

    def run(step, *options, top="", gpu="gfx950", config=probe_model.CONFIG):
        text = dry_runs.recipe_text("0.5.14", aiter, ["--attention-backend", "triton"], WITHOUT_AITER, 0, gpu)
        patches = probe_model.add_to(shipped, step, top)
        write_files(shipped, {"manifests/probe.toml": text.replace('"0.5.14"', f'"0.5.14", patches = "{patches}"')})
        model = models.write_model(tmp_path / "model", config)
        return dayzero("audit", model, "-m", "probe", *options, "--json", code=1).json

    return run


def in_the_probe(report, kind="start-up"):
    return [finding for finding in of_kind(report, kind) if finding["file"].endswith("probe.py")]


def test_names_calls_and_kinds_of_arguments_are_held_against_aiter(audit):
    report = audit(
        """
        if batch.forward_mode.is_decode():
            return rms_norm(x, x[0], "1e-6")
        from aiter.ops.no_such_module import anything
        shuffle_weight(x, no_such_argument=True)
        return shuffle_weight(x.new_empty(len(x), 100))
        """,
        "--offline",
        top="""
        from aiter import no_such_name, rms_norm
        from aiter.ops.shuffle import shuffle_weight
        try:
            from aiter import an_optional_name
        except ImportError:
            pass
        """,
    )
    name, kind, module, keyword, assertion = in_the_probe(report)
    needs = [(finding["needs"]["module"], finding["needs"]["name"]) for finding in (name, module, keyword)]
    assert needs == [
        ("aiter", "no_such_name"),
        ("aiter.ops.no_such_module", "anything"),
        ("aiter.ops.shuffle", "shuffle_weight"),
    ]
    assert "history was not searched" in name["remedy"]
    assert "Expected a value of type 'float' for argument 'epsilon'" in kind["message"]
    assert "AssertionError" in assertion["message"] and "(in aiter/ops/shuffle.py:" in assertion["message"]
    assert "an_optional_name" in str(report["notes"]) and "an_optional_name" not in str(report["findings"])
    assert [(run["started"], run["outcome"]) for run in report["dry_runs"]] == [(False, "does not start")]


def test_an_error_is_a_finding_unless_it_rests_on_a_made_up_value(audit):
    report = audit(
        """
        if len(x) > 4096:
            return {"short": 1}["long"]
        if len(x) == 48:
            return x @ x.new_empty(7, 7)
        if batch.forward_mode.is_decode():
            return {}[sgl_kernel.moe_align_block_size(x)]
        counts = torch.zeros(1, dtype=torch.int32, device="cuda")
        sgl_kernel.moe_sum(x, counts)
        return 1 // counts.item()
        """,
        "--offline",
        top="import sgl_kernel",
        config={**probe_model.CONFIG, "max_position_embeddings": 32768, "num_experts": 8},
    )
    long_prompt, shapes = in_the_probe(report)
    assert long_prompt["message"].endswith("KeyError: 'long'")
    assert long_prompt["consequence"] == "the server stops at a long prompt"
    assert "[48, 256] X [7, 7]" in shapes["message"]
    unsure = [line for line in report["not_checked"] if "probe.py" in line]
    assert [line.split(": ")[3] for line in unsure] == ["KeyError", "ZeroDivisionError"]
    assert any("the model has experts, and neither" in line for line in report["not_checked"])


def test_tritons_kernels_are_compiled_for_the_gpu(audit):
    report = audit(
        """
        for kernel, options in ((product, {"SIZE": 32}), (large_product, {"SIZE": 256}), (copy, {"maxnreg": 64})):
            kernel[(1,)](x, **options)
        odd[(1,)](x)
        tuned[(1,)](x)
        """,
        "--compile",
        gpu="gfx942",
        top="""
        import triton
        import triton.language as tl

        @triton.jit
        def product(x, SIZE: tl.constexpr):
            places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
            tl.store(x + places, tl.dot(tl.load(x + places), tl.load(x + SIZE + places)).to(tl.bfloat16))

        @triton.jit
        def large_product(x, SIZE: tl.constexpr):
            rows = tl.arange(0, 32)
            inner = tl.arange(0, 8 * SIZE)
            left = tl.load(x + rows[:, None] * SIZE + inner[None, :])
            right = tl.load(x + inner[:, None] * SIZE + rows[None, :])
            tl.store(x + rows[:, None] * 32 + rows[None, :], tl.dot(left, right).to(tl.bfloat16))

        @triton.jit
        def copy(x):
            tl.store(x, tl.load(x + 1))

        @triton.jit
        def odd(x):
            tl.store(x + tl.arange(0, 3), 0)

        @triton.autotune([triton.Config({"SIZE": 3}), triton.Config({"SIZE": 4})], key=[])
        @triton.jit
        def tuned(x, SIZE: tl.constexpr):
            tl.store(x + tl.arange(0, SIZE), 0)
        """,
    )
    faults = {finding["kernel"]: finding["message"] for finding in of_kind(report, "triton-kernel")}
    assert set(faults) == {"large_product", "copy", "odd"}
    assert faults["large_product"].endswith("bytes of LDS, and the GPU has 65536")
    assert "maxnreg" in faults["copy"] and "power of 2" in faults["odd"]
    assert {"product", "tuned", "_fwd_kernel"} <= {kernel["name"] for kernel in report["compiled_kernels"]}
