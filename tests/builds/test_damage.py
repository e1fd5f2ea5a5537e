"""What the cache holds is checked before it is trusted; a damaged layer is named."""

import json
import random

import pytest
import zstandard

from tests.helpers.images import make_layout
from tests.helpers.toy import base_layer

pytestmark = pytest.mark.quick

HARM = {
    "emptied": lambda file: file.write_bytes(b""),
    "changed": lambda file: file.write_bytes(file.read_bytes().replace(b"1", b"2").replace(b"e", b"a")),
    "removed": lambda file: file.unlink(),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("kind", ["layers", "trees", "memos", "seals"])
def test_a_damaged_cache_changes_neither_the_image_nor_the_lock(toy, kind, harm):
    digest, lock = toy.build().digest, toy.lock.read_text()
    files = [file for file in sorted((toy.folder / "cache" / kind).rglob("*")) if file.is_file()]
    assert files
    for file in random.Random(0).sample(files, min(len(files), 4)):
        if file.exists():
            file.chmod(0o644)
            HARM[harm](file)
        toy.lock.unlink()
        assert (toy.build().digest, json.loads(toy.lock.read_text())) == (digest, json.loads(lock))


@pytest.mark.parametrize("spoil", [lambda data: data[:20] + bytes(len(data) - 20), lambda data: data[: len(data) // 2]])
def test_a_corrupt_zstd_layer_is_named(toy, spoil):
    base = make_layout(toy.folder / "zstd", [base_layer()], compress=lambda tar: spoil(zstandard.compress(tar)))
    assert "layer sha256:" in toy.run("build", "--base", base, code=2).err
