"""The kinds of tuned table. `aiter_tables` corrects each description from the aiter at hand, and adds later kinds."""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from builder.recipe.upstreams import MOE_KEY_COLUMNS, MOE_KIND, TRITON_KIND
from builder.support.errors import BadInput
from builder.support.suggest import did_you_mean

GEMM_KEY = ("cu_num", "M", "N", "K")
_BATCHED_KEY = ("cu_num", "B", "M", "N", "K")
_A8W8 = "ops/gemm_op_a8w8.py"


@dataclass(frozen=True)
class TableKind:
    name: str  # aiter merges configs/NAME.csv with each configs/model_configs/*NAME*.csv
    variable: str  # when it is set, only the files that it lists are read
    key_columns: tuple[str, ...]
    batch_column: str = "M"
    kernel_names: str = ""  # a pattern for the names that only this kind has
    entry: tuple[str, str] = ("", "")  # the file and function that look a row up and run it
    modules: Mapping[str, str] = field(default_factory=dict)  # by libtype, the module that its rows are compiled into
    also_runs: tuple[str, ...] = ()  # libtypes that another function takes from the same table
    tuners: tuple[tuple[str, ...], ...] = ()  # a script with its options; the first that the image has is run
    weight_bytes: float = 1

    @property
    def is_gemm(self) -> bool:
        return self.name not in (MOE_KIND, TRITON_KIND)

    @property
    def baked_name(self) -> str:
        return f"dayzero_{self.name}.csv"

    def is_merged(self, filename: str) -> bool:
        return fnmatch.fnmatchcase(filename, f"*{self.name}*.csv") and "untuned" not in filename

    def key_of(self, cells: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(cells.get(column, "") for column in self.key_columns)

    def cells_of(self, key: Sequence[str]) -> dict[str, str]:
        return dict(zip(self.key_columns, key, strict=True))

    def key_json(self, key: Sequence[str]) -> dict[str, int | str]:
        return {column: int(cell) if cell.isdigit() else cell for column, cell in self.cells_of(key).items() if cell}


MOE = TableKind(
    MOE_KIND,
    "AITER_CONFIG_FMOE",
    MOE_KEY_COLUMNS,
    "token",
    tuners=(("csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py",),),
)
TRITON = TableKind(TRITON_KIND, "SGLANG_MOE_CONFIG_DIR", ("config", "M"))
BF16 = TableKind(
    "bf16_tuned_gemm",
    "AITER_CONFIG_GEMM_BF16",
    (*GEMM_KEY, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"),
    entry=("tuned_gemm.py", "gemm_a16w16"),
    modules={"opus": "module_deepgemm_opus"},
    tuners=(("csrc/gemm_a16w16/gemm_tuner.py",), ("gradlib/gradlib/gemm_tuner.py",)),
    weight_bytes=2,
)
_GEMMS = (
    BF16,
    TableKind(
        "a8w8_tuned_gemm",
        "AITER_CONFIG_GEMM_A8W8",
        (*GEMM_KEY, "q_dtype_w"),
        kernel_names="a8w8_rowwise_",
        entry=(_A8W8, "gemm_a8w8_CK"),
        modules={"ck": "module_gemm_a8w8"},
        tuners=(("csrc/ck_gemm_a8w8/gemm_a8w8_tune.py",),),
    ),
    TableKind(
        "a8w8_bpreshuffle_tuned_gemm",
        "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
        (*GEMM_KEY, "q_dtype_w"),
        kernel_names="a8w8_bpreshuffle_|flydsl_bpreshuf|_ZN.*I8gemm",
        entry=(_A8W8, "gemm_a8w8_bpreshuffle"),
        modules={"ck": "module_gemm_a8w8_bpreshuffle", "cktile": "module_gemm_a8w8_bpreshuffle_cktile"},
        also_runs=("asm",),
        tuners=(("csrc/ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py",),),
    ),
    TableKind(
        "a8w8_blockscale_tuned_gemm",
        "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
        GEMM_KEY,
        kernel_names=r"a8w8_blockscale_\d",
        entry=(_A8W8, "gemm_a8w8_blockscale"),
        modules={"ck": "module_gemm_a8w8_blockscale", "cktile": "module_gemm_a8w8_blockscale_cktile"},
        tuners=(("csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py",),),
    ),
    TableKind(
        "a8w8_blockscale_bpreshuffle_tuned_gemm",
        "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
        GEMM_KEY,
        kernel_names="a8w8_blockscale_bpreshuffle_|_ZN.*blockscale_BpreShuffle|.*128_bpreshuffle|.*_bs_bpreshuf",
        entry=(_A8W8, "gemm_a8w8_blockscale_bpreshuffle"),
        modules={
            "ck": "module_gemm_a8w8_blockscale_bpreshuffle",
            "cktile": "module_gemm_a8w8_blockscale_bpreshuffle_cktile",
            "opus": "module_deepgemm_opus",
        },
        tuners=(
            ("csrc/ck_gemm_a8w8_blockscale_bpreshuffle/gemm_a8w8_blockscale_bpreshuffle_tune.py",),
            ("csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py", "--preshuffle"),
        ),
    ),
    TableKind(
        "a4w4_blockscale_tuned_gemm",
        "AITER_CONFIG_GEMM_A4W4",
        GEMM_KEY,
        kernel_names="a4w4_blockscale_|_ZN.*f4gemm",
        entry=("ops/gemm_op_a4w4.py", "gemm_a4w4"),
        modules={"ck": "module_gemm_a4w4_blockscale"},
        tuners=(("csrc/ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_tune.py",),),
        weight_bytes=0.5,
    ),
    TableKind(
        "a8w8_tuned_batched_gemm",
        "AITER_CONFIG_A8W8_BATCHED_GEMM",
        _BATCHED_KEY,
        kernel_names="a8w8_batched_",
        entry=("ops/batched_gemm_op_a8w8.py", "batched_gemm_a8w8_CK"),
        modules={"ck": "module_batched_gemm_a8w8"},
        tuners=(("csrc/ck_batched_gemm_a8w8/batched_gemm_a8w8_tune.py",),),
    ),
    TableKind(
        "bf16_tuned_batched_gemm",
        "AITER_CONFIG_BF16_BATCHED_GEMM",
        _BATCHED_KEY,
        kernel_names="bf16_batched_",
        entry=("ops/batched_gemm_op_bf16.py", "batched_gemm_bf16_CK"),
        modules={"ck": "module_batched_gemm_bf16"},
        tuners=(("csrc/ck_batched_gemm_bf16/batched_gemm_bf16_tune.py",),),
        weight_bytes=2,
    ),
)
KINDS = {kind.name: kind for kind in (MOE, *_GEMMS, TRITON)}


def kind_named(name: str) -> TableKind:
    if name not in KINDS:
        raise BadInput(f"there is no kind of table {name!r}", hint=did_you_mean(name, KINDS))
    return KINDS[name]


def kind_of_file(path: str) -> TableKind | None:
    """Of a table that aiter or sglang has merged. sglang 1.0 leaves out the "tuned" words, and adds a hash."""
    stem = posixpath.basename(path).partition(".")[0]
    return next((kind for name, kind in KINDS.items() if stem in (name, re.sub("_tuned_gemm|^tuned_", "", name))), None)


def gemm_kind_of(name: str, columns: Collection[str], kernels: Collection[str]) -> TableKind:
    """Several kinds have one header. Then the kernels' names tell, or else the file's."""
    if "solidx" in columns or "outdtype" in columns:
        return BF16
    fitting = [
        kind
        for kind in _GEMMS[1:]
        if ("B" in columns) == ("B" in kind.key_columns)
        and ("q_dtype_w" not in columns or "q_dtype_w" in kind.key_columns)
    ]
    by_kernels = [kind for kind in fitting if any(re.match(kind.kernel_names, kernel) for kernel in kernels)]
    found = by_kernels or [kind for kind in fitting if kind.name in posixpath.basename(name).lower()]
    if len(found) != 1:
        raise BadInput(
            f"{name} could be a table of {' or '.join(kind.name for kind in found or fitting)}",
            hint="say which, with --kind or with kind in [[tables]]; a file holds one kind",
        )
    return found[0]


def with_key_in(kind: TableKind, columns: Collection[str]) -> TableKind:
    """An older aiter has a shorter key. Whether it is enough is judged against the pinned one."""
    if not kind.is_gemm:
        return kind
    return replace(kind, key_columns=tuple(name for name in kind.key_columns if name in (*_BATCHED_KEY, *columns)))
