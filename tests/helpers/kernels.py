"""Captures for the toy recipe."""

from builder.image.kernels.capture import AboutCapture, Capture, save_capture
from builder.image.kernels.made_for import made_for
from builder.image.recorded import ImageRecord
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.support.context import Context


def pin_capture(toy, files, site, profiles=None):
    """As if a server of the recipe's present image had compiled these files."""
    toy.set(kernels={"ahead_of_time": []})
    image = open_image(parse_reference(f"oci:{toy.build().layout}"), Context.from_environment())
    about = AboutCapture(made_for(ImageRecord(image, toy.name)), site, profiles or {})
    pin = save_capture(Capture(about, files), toy.manifest.parent / "kernels", toy.name)
    toy.set(kernels={"ahead_of_time": [], "captured": {"file": f"kernels/{pin.file.name}", "sha256": pin.sha256}})
    return pin


def aiter_entry_point(compile_kernel):
    """As aiter/aot/flydsl/moe.py: a job for each kernel of a row, a warning for a name that it does not know, and a
    result with no time for a compile that failed. `compile_kernel` is a statement that has `kernel_name` and `token_num`.
    """
    return f"""
import csv, os
assert os.environ["AITER_AOT_IMPORT"] == "1"

def parse_csv(csv_path):
    for row in csv.DictReader(open(csv_path)):
        for name in (row["kernelName1"], row["kernelName2"]):
            if name.endswith("_fp4"):
                print("  [WARN] Unknown kernel name:", name)
            else:
                yield dict(kernel_name=name, token_num=int(row["token"]))

def compile_one_config(kernel_name, token_num):
    try:
        {compile_kernel}
    except Exception as error:
        print("  [FAIL] compile ", kernel_name, error)
        return dict(compile_time=None)
    return dict(compile_time=0.1)
"""
