"""The shipped recipe with its patches, and with profiles for the CPU. It has no table, since the base has no aiter."""

from pathlib import Path

import tomlkit

from tests.e2e.models import DRAFT, MODEL
from tests.helpers.tools import PROJECT

_ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    # The base has no compiler.
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_ON_THE_CPU = ["--device", "cpu", "--max-total-tokens", "8192", "--sleep-on-idle"]
_SPECULATING = [
    *("--speculative-draft-model-path", DRAFT, "--disable-cuda-graph", "--disable-overlap-schedule"),
    *("--context-length", "640", "--chunked-prefill-size", "256"),  # so that the gate's long prompts take seconds
    *("--chat-template", "/templates/examples.jinja"),
    *("--tool-call-parser", "qwen"),
]
# In a stream, the parser of 0.5.14 finds `</think>` only if that is one token, which for this model it is not.
_REASONING = {"0.5.14": [], "0.5.23": ["--reasoning-parser", "deepseek-r1"]}
# For each release: an attention backend that can speculate here, and what it needs.
_BACKENDS = {
    "0.5.14": ("triton", {"TRITON_INTERPRET": "1"}),  # the kernels that `site/` leaves are interpreted
    "0.5.23": ("intel_amx", {}),
}


def _sampling_patch_for_0_5_23():
    """There upstream has fixed ROCm, and the CPU is still greedy. Patch 0003 needs only other context lines."""
    patch = (PROJECT / "patches/sglang/0003-sample-under-speculation.patch").read_text()
    context = "     # Sample tokens\n     if sampling_info.is_all_greedy or _is_npu or _is_hip:\n"
    assert context in patch
    return patch.replace(context, "         use_rejection_sampling=use_rejection_sampling,\n     ):\n")


def recipe_files(name, release, base):
    backend, env = _BACKENDS[release]
    speculating = {
        "speculation": {"algorithm": "STANDALONE", "steps": 5, "topk": 1, "draft_tokens": 6},
        "args": [*_ON_THE_CPU, *_SPECULATING, *_REASONING[release], "--attention-backend", backend],
        "env": env,
    }
    recipe = {
        "extends": "glm-5.2-mi355x",
        "model": MODEL,
        "base": {"image": base},
        "moe": {"tables": [], "require": {"single-stream": [], "throughput": []}},
        "files": [{"from": "examples.jinja", "to": "/templates/"}],
        "env": _ENV,
        "smoke": {"long_context": 80, "soak_seconds": 0, "soak_clients": 2},
        "profiles": {
            "cpu": {"args": [*_ON_THE_CPU, "--attention-backend", "torch_native", "--tool-call-parser", "qwen25"]},
            "cpu-speculation": speculating,
            "cpu-depth-4": {
                **speculating,
                "speculation": {**speculating["speculation"], "steps": 4, "draft_tokens": 5},
            },
            "cpu-no-speculation": {**speculating, "speculation": {"steps": 0}},
        },
    }
    files = {"manifests/examples.jinja": Path(__file__).with_name("examples.jinja").read_text()}
    if release == "0.5.23":
        recipe["sglang"] = {"release": release, "patches": "patches/sglang-on-a-cpu"}
        files["patches/sglang-on-a-cpu/0003-sample-on-a-cpu.patch"] = _sampling_patch_for_0_5_23()
    return {**files, f"manifests/{name}.toml": tomlkit.dumps(recipe)}
