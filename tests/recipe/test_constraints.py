import codecs
import random

import pytest

from builder.recipe.constraints import constraints_for
from builder.recipe.workspace import Workspace
from builder.support.errors import BadInput
from tests.helpers.repos import write_files
from tests.helpers.rocm_base import dockerfile_pins
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

COMMITS = {"sglang": "a" * 40, "aiter": "b" * 40}


def constraints_in(toy, content, commits=COMMITS, name="toy"):
    write_files(toy.root, {"manifests/toy.constraints.txt": content})
    return constraints_for(Workspace(toy.root).load(name), commits)


def test_the_shipped_ones_are_for_the_shipped_recipe_and_agree_with_the_dockerfile():
    manifest = Workspace(PROJECT).load()
    pins = constraints_for(manifest, {name: pin.commit for name, pin in manifest.pins.items()}).pins
    assert set(dockerfile_pins()) - set(pins) == {"triton==3.6.0"}
    assert all("==" in pin and not pin.startswith("nvidia") for pin in pins)


def test_every_shipped_pin_has_hashes_and_the_dockerfile_installs_nothing_unchecked():
    manifest = Workspace(PROJECT).load()
    shipped = constraints_for(manifest, {name: pin.commit for name, pin in manifest.pins.items()})
    assert {*shipped.pins, *dockerfile_pins()} <= shipped.hashes.keys()
    assert "pip install" not in (PROJECT / "dockerfiles/source.Dockerfile").read_text()


def test_hashes_are_read_as_pip_compile_writes_them(toy):
    text = f"Some_Words==1.0 \\\r\n    --hash=sha256:{'A' * 64} \\\r\n    --hash=sha256:{'b' * 64}\r\n    # via other\r\nb==2"
    constraints = constraints_in(toy, text)
    assert constraints.pins == ("Some_Words==1.0", "b==2")
    assert constraints.hashes == {"some-words==1.0": ["a" * 64, "b" * 64]}


def test_they_hold_for_a_child_and_not_for_other_sources(toy):
    write_files(toy.root, {"manifests/child.toml": 'extends = "toy"\n'})
    empty = constraints_in(toy, "")
    assert empty.why_none == "toy.constraints.txt names no package"
    text = empty.heading + "numpy==2.2.6\n"
    assert constraints_in(toy, text, name="child").pins == ("numpy==2.2.6",)
    moved = constraints_in(toy, text, {**COMMITS, "sglang": "c" * 40})
    assert (moved.pins, moved.why_none) == ((), "toy.constraints.txt is for another sglang")


def test_what_the_build_compiles_or_the_recipe_names_is_not_pinned_by_them(toy):
    toy.set(source_build={"base": toy.base, "packages": ["Tile_Lang @ git+https://example.com/t.git"]})
    listed = "sglang==0.5.14\namd_aiter==1\nTorch==2.9.1+rocm\ntriton==3.6.0\ntile-lang==0.1+git\ntorchao==0.9.0\n"
    assert constraints_in(toy, listed).pins == ("torchao==0.9.0",)


@pytest.mark.parametrize("seed", range(10))
def test_however_the_file_is_saved(toy, seed):
    rng = random.Random(seed)
    pins = tuple(f"package-{number}=={rng.randrange(9)}.{rng.randrange(99)}" for number in range(20))
    spellings = ("{}", "  {}\t", "{}  # why", "\n{}")
    lines = [f"#SGLANG : {COMMITS['sglang']}", *(rng.choice(spellings).format(p.replace("==", " == ")) for p in pins)]
    data = codecs.encode(rng.choice(["\n", "\r\n"]).join(lines), rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert constraints_in(toy, data).pins == pins


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("numpy", "txt:2: not a package with a version"),
        ("--index-url https://me:secret@example.com", "txt:2: not a package"),
        ("a @ https://me:secret@example.com/a.whl", "txt:2: not a package"),
        ("b==1 --hash=md5:00", "txt:2: not a package"),
        (f"b>=1 --hash=sha256:{'0' * 64}", "txt:2: a hash of no single version"),
        ("# format: 2", "this dayzero reads 1"),
    ],
)
def test_bad_lines_are_named_and_not_repeated(toy, line, words):
    with pytest.raises(BadInput, match=words) as raised:
        constraints_in(toy, f"a==1\n{line}\n")
    assert "secret" not in raised.value.message
