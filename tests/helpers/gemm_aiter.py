"""An aiter with GEMM tables, laid out as the pinned one is. The benchmark `tables` holds our reading against the real one.

Its block-scale module finds a kernel by name, and its a8w8 module has the shapes compiled in. No timing was measured.
"""

import json

from tests.helpers.images import make_layout, under
from tests.helpers.repos import write_files
from tests.helpers.toy import AITER, SGLANG

BLOCK, A8W8, BF16 = "a8w8_blockscale_tuned_gemm", "a8w8_tuned_gemm", "bf16_tuned_gemm"
BUILT, UNBUILT, ROWWISE = "a8w8_blockscale_1x128_small", "a8w8_blockscale_1x128_large", "a8w8_rowwise_small"
_RESULT = {"splitK": 0, "us": 5.5, "kernelName": BUILT, "tflops": 1.5, "bw": 2.5, "errRatio": 0.0}
_SHAPE = {"gfx": "gfx950", "cu_num": 256, "M": 16, "N": 1024, "K": 512}
_DEFAULTS = {
    BLOCK: {**_SHAPE, "libtype": "ck", "kernelId": 0, **_RESULT},
    A8W8: {**_SHAPE, "q_dtype_w": "torch.int8", "kernelId": 0, **_RESULT, "kernelName": ROWWISE},
    BF16: {
        **_SHAPE,
        "bias": False,
        "dtype": "torch.bfloat16",
        "outdtype": "torch.bfloat16",
        "scaleAB": False,
        "bpreshuffle": False,
        "libtype": "triton",
        "solidx": 0,
        "splitK": 0,
        "us": 5.5,
        "kernelName": "auto",
        "err_ratio": 0.0,
        "tflops": 1.5,
        "bw": 2.5,
    },
}
CONFIGS = "srt/layers/moe/fused_moe_triton/configs"
CONFIG = "E=8,N=4096,device_name=AMD_Instinct_MI355X.json"
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4}


def gemm_table(kind, *rows):
    """Each row is given by what differs from the usual one."""
    lines = [_DEFAULTS[kind], *({**_DEFAULTS[kind], **row}.values() for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def gemm_miss(kind, m, n=1024, k=512):
    more = " dtype='torch.bfloat16' otype='torch.bfloat16' bias=False, scaleAB=False, bpreshuffle=False" * (
        kind == BF16
    )
    return f"[aiter] shape is M:{m}, N:{n}, K:{k}{more}, not found tuned config in /tmp/aiter_configs/{kind}.csv, will use default config!\n"


def config_miss(name=CONFIG):
    said = "Using default MoE kernel config. Performance might be sub-optimal!"
    return f"{said} Config file not found at /s/configs/triton_3_6_0/{name}, you can create them with\n"


_VARIABLES = {"FMOE": "tuned_fmoe", "GEMM_A8W8_BLOCKSCALE": BLOCK, "GEMM_A8W8": A8W8, "GEMM_BF16": BF16}
_LOOKUPS = """
def get_CKGEMM_config(M, N, K):
    return get_padded_m(M, N, K, 0)
def gemm_a8w8_CK(x):
    return get_CKGEMM_config(*x)
def gemm_a8w8_blockscale(x):
    return get_CKGEMM_config(*x)["libtype"] == "ck"
def gemm_a16w16(x):
    return get_CKGEMM_config(*x)["libtype"] in ("triton", "hipblaslt")
"""
_KERNELS = "from types import SimpleNamespace\n{} = {{n: SimpleNamespace(name=name) for n, name in enumerate({})}}\n"
GEMM_AITER = {
    **under("aiter", AITER),
    "aiter/jit/core.py": "".join(
        f'get_config_file("AITER_CONFIG_{v}", DEFAULT, "{n}")\n' for v, n in _VARIABLES.items()
    )
    + 'raise RuntimeError("Found duplicate shape entries")\n',
    "aiter/jit/optCompilerConfig.json": json.dumps(
        {
            f"module_{name}": {"blob_gen_cmd": f"f'{{AITER_CSRC_DIR}}/ck_{name}/gen_instances.py --tune_file x'"}
            for name in ("gemm_a8w8", "gemm_a8w8_blockscale")
        }
    ),
    "aiter/ops/gemm_op_a8w8.py": _LOOKUPS,
    "aiter/tuned_gemm.py": _LOOKUPS,
    f"aiter/configs/{BLOCK}.csv": gemm_table(BLOCK, {"N": 7168}),
    f"aiter/configs/model_configs/other_{BLOCK}.csv": gemm_table(BLOCK, {"N": 4096}),
    f"aiter/configs/{A8W8}.csv": gemm_table(A8W8, {"N": 7168}),
    f"aiter/configs/{BF16}.csv": gemm_table(BF16),
    "aiter/configs/a8w8_blockscale_untuned_gemm.csv": "M,N,K\n",
    "aiter/configs/a8w8_untuned_gemm.csv": "M,N,K,q_dtype_w\n",
    "aiter/configs/bf16_untuned_gemm.csv": "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n",
    "csrc/ck_gemm_a8w8/gen_instances.py": _KERNELS.format("kernels_list", [ROWWISE]),
    "csrc/ck_gemm_a8w8_blockscale/gen_instances.py": _KERNELS.format("candidate_kernels_dict", [BUILT, UNBUILT])
    + "from chip_info import write_name_keyed_lookup_header\ncandidate_kernels_by_name = {}\n",
}
PREBUILT = {f"aiter/jit/module_{name}.so": "compiled" for name in ("gemm_a8w8", "gemm_a8w8_blockscale")}
TRITON_SGLANG = {
    "srt/layers/moe/fused_moe_triton/fused_moe_triton_config.py": "",
    f"{CONFIGS}/triton_3_6_0/{CONFIG.replace('E=8', 'E=64')}": json.dumps({"1": TILES}),
}


def with_gemms(toy, aiter=None, sglang=None, only_in_base=None, env=()):
    """Move the toy's pins and base to this aiter, with these files more."""
    aiter, sglang = {**GEMM_AITER, **(aiter or {})}, {**SGLANG, **TRITON_SGLANG, **(sglang or {})}
    commits = {"aiter": toy.aiter.commit(aiter), "sglang": toy.sglang.commit(under("python/sglang", sglang))}
    top = under("sgl-workspace/aiter", {**aiter, **PREBUILT, **(only_in_base or {})})
    top |= under("sgl-workspace/sglang/python/sglang", sglang)
    toy.base = make_layout(toy.folder / f"base-{commits['aiter']}", [top], settings={"Env": ["PATH=/bin", *env]})
    toy.set(base={"image": toy.base}, **{name: {**toy.recipe[name], "commit": at} for name, at in commits.items()})
    return toy


def add_table(toy, name, text, **options):
    write_files(toy.root, {f"manifests/{name}": text})
    toy.set(
        tables=[*(each for each in toy.recipe.get("tables", ()) if each["file"] != name), {"file": name, **options}]
    )
