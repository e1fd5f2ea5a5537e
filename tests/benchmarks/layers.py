"""A working folder on its way to the engine, what a changed patch moves, and how the survey grows."""

import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from builder.image.survey import SurveyQuery, survey_base
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.support.cache import Cache
from builder.support.context import Context
from tests.benchmarks.measuring import command, install_alone, median_time, show, timed
from tests.e2e.scenario import TRANSFORMERS_PATCH
from tests.e2e.serving_base import serving_base
from tests.helpers import releases
from tests.helpers.docker_engine import sandbox
from tests.helpers.images import SGLANG_AT, Built, make_layout, tar_of, under
from tests.helpers.repos import write_files
from tests.helpers.toy import base_layer

RECIPE = """
model = "some/model"
gpu = "gfx950"
sglang = {{ {source} }}
aiter.from_base = true
base.image = "{base}"
"""
# In a process of its own, so that nothing of an earlier survey is in memory.
SURVEY = "import sys; from tests.benchmarks.layers import survey; print(survey(*sys.argv[1:]))"


def survey(base, cache):
    context = Context(Cache(Path(cache)))
    shutil.rmtree(Path(cache, "memos"), ignore_errors=True)
    image, question = open_image(parse_reference(base), context), SurveyQuery(("sglang/srt/model.py",), {}, 256)
    return timed(lambda: survey_base(image, base, question, context))


def _seconds_of_survey(base, cache):
    return float(subprocess.run([sys.executable, "-c", SURVEY, base, cache], capture_output=True, check=True).stdout)


def _layered(folder, layers):
    """sglang is at the bottom. Each layer above has 4,000 entries, of which a tenth are in sglang."""

    def layer(number):
        files = {f"opt/part{number}/d{n // 40}/f{n}.py": "" for n in range(3600)}
        return tar_of(files | under(f"{SGLANG_AT}/srt/part{number}", {f"f{n}.py": "" for n in range(400)}))

    return make_layout(folder, [base_layer(), *map(layer, range(layers))])


def _survey(folder):
    seconds = {}
    for layers in (25, 50):
        base, cache = _layered(folder / f"layered-{layers}", layers), folder / "scans"
        _seconds_of_survey(base, cache)
        seconds[layers] = statistics.median(_seconds_of_survey(base, cache) for _ in range(3))
    show("survey of 50 scanned layers, 200,000 entries", f"{seconds[50]:.2f} s", "under 2 s", seconds[50] < 2)
    show(
        "  beside 25 layers",
        f"{seconds[50] / seconds[25]:.1f}x",
        "linear: at most 2.5x",
        seconds[50] < 2.5 * seconds[25],
    )

    base = serving_base("0.5.14", folder / "serving")
    layout = Built(base.removeprefix("oci:"))
    blobs = [layout.layout / "blobs/sha256" / layer["digest"][7:] for layer in layout.manifest["layers"]]
    pipe = ["sh", "-c", 'for blob; do gzip -dc "$blob" | tar t >/dev/null; done', "-", *blobs]
    pairs = [
        (_seconds_of_survey(base, folder / f"cold-{run}"), timed(lambda: subprocess.run(pipe, check=True)))
        for run in range(3)
    ]
    cold, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    show(
        "cold survey of the serving base, beside gzip -dc | tar t",
        f"{cold:.1f} s, {cold / theirs:.2f}x",
        "at most 1x",
        cold <= theirs,
    )


def _builds(folder):
    program, work = install_alone(folder / "alone"), folder / "work/python/sglang"
    shutil.copytree(releases.sglang_tree().package_folder, work)
    os.environ["DAYZERO_MIRROR"] = str(releases.mirror_of(folder / "mirror", "0.5.15"))
    base = serving_base("0.5.14", folder / "serving-for-builds")
    with sandbox(folder / "cache") as docker:
        docker.load(base)

        def build(recipe, *options):
            write_files(folder, {f"manifests/{docker.name}.toml": recipe})
            words = ("build", docker.name, "--workspace", folder, *options, "--json")
            return json.loads(command(*words, program=program, PYTHONDONTWRITEBYTECODE="", DOCKER_HOST=docker.host))

        def with_a_new_model(names=itertools.count()):  # noqa: B008
            (work / f"srt/models/day0_{next(names)}.py").write_text(f"weights = {random.random()}\n")
            build(RECIPE.format(source=f'path = "{work}"', base=base), "--load")

        with_a_new_model()
        seconds = median_time(with_a_new_model)
        show("a folder with one new model file, into the engine", f"{seconds:.2f} s", "under 2 s", seconds < 2)

    recipe = RECIPE.format(source='release = "0.5.15", overlay = true', base=base)
    recipe += 'python.packages = ["transformers==5.12.1"]\n'
    layers = []
    for value in ("True", "False"):
        write_files(folder, {"patches/transformers/0001-add.patch": TRANSFORMERS_PATCH.replace("True", value)})
        seconds = timed(lambda: layers.append(Built(build(recipe)["layout"]).manifest["layers"]))
        show(
            f"0.5.15 over 0.5.14 with transformers, {'cold' if value == 'True' else 'after a changed patch'}",
            f"{seconds:.1f} s",
        )
    show("  its layers", ", ".join(f"{layer['size'] / 1e6:.2f} MB" for layer in layers[1][-3:]))
    moved = sum(layer["size"] for layer in layers[1] if layer not in layers[0])
    show("  new bytes after the changed patch", f"{moved / 1000:.0f} kB", "under 1 MB", moved < 1e6)


def run(folder):
    _survey(folder)
    _builds(folder)
