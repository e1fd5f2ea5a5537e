"""Tuners that time nothing. They take upstream's arguments, and note each shape in $HF_HOME/tuned as they start it.

The shape named in $HF_HOME/stall never ends, and those in $HF_HOME/untunable get no row.
"""

from tests.helpers import tables
from tests.helpers.gemm_aiter import BF16, BLOCK, TILES, gemm_table

_AITERS = """
import argparse, csv, os, pathlib, time
parser, home = argparse.ArgumentParser(), pathlib.Path(os.environ["HF_HOME"])
for option in ("-i", "-o", "--batch"):
    parser.add_argument(option, required=True)
options, (usual,) = parser.parse_args(), csv.DictReader({table!r}.splitlines())
output = open(options.o, "w", buffering=1)
writer = csv.DictWriter(output, usual)
writer.writeheader()
for shape in csv.DictReader(open(options.i)):
    name = shape.get("token") or "{{M}}x{{N}}".format(**shape)
    print("tuning", name, flush=True)
    while (home / "stall").exists() and (home / "stall").read_text() == name:
        time.sleep(0.05)
    open(home / "tuned", "a").write(name + " ")
    if not (home / "untunable").exists() or name not in (home / "untunable").read_text().split():
        writer.writerow(usual | shape)
"""
AITER_TUNERS = {
    "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py": _AITERS.format(table=tables.table(tables.row())),
    "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py": _AITERS.format(table=gemm_table(BLOCK, {})),
    "gradlib/gradlib/gemm_tuner.py": _AITERS.format(table=gemm_table(BF16, {})),
}
TRITON_TUNER = f"""
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--tp-size", type=int)
parser.add_argument("--tune", action="store_true", required=True)
parser.add_argument("--disable-shared-experts-fusion", action="store_true")
options = parser.parse_args()
name = f"E={{9 - options.disable_shared_experts_fusion}},N={{16384 // options.tp_size}},device_name=AMD_Instinct_MI355X.json"
json.dump({{"1": {TILES!r}}}, open(name, "w"))
"""
