import gzip
import hashlib
import io
import random
import tarfile

import pytest

from builder.oci.layer import LayerEntry, gzip_stored, write_tar

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("size", [0, 1, 65534, 65535, 65536, 131070, 200_001])
def test_stored_gzip_is_gzip(size):
    data = random.Random(size).randbytes(size)
    assert gzip.decompress(gzip_stored(data)) == data


@pytest.mark.parametrize("seed", range(10))
def test_a_tar_holds_its_entries_whatever_their_order(seed):
    rng = random.Random(seed)
    names = {"/" + "".join(rng.choices("abé日 -.", k=rng.randint(1, 300))) + "x" for _ in range(8)}
    entries = [
        LayerEntry(name, data=rng.randbytes(rng.randint(0, 2000)), uid=rng.choice([0, 3_000_000])) for name in names
    ]
    data = write_tar(entries)
    assert write_tar(rng.sample(entries, len(entries))) == data
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        found = {(f"/{m.name}", archive.extractfile(m).read(), m.uid) for m in archive}
    assert found == {(entry.path, entry.data, entry.uid) for entry in entries}


def test_the_bytes_of_a_layer_never_change():
    """A new Python or zlib must not move anyone's digests."""
    entries = [
        LayerEntry("/a", "folder", mode=0o755),
        LayerEntry("/a/" + "é" * 120, data=b"x"),
        LayerEntry("/l", "symlink", b"a"),
    ]
    assert (
        hashlib.sha256(gzip_stored(write_tar(entries))).hexdigest()
        == "b72bf432a11f46c889e4f50407900ba3986368021b1c0ca431c3eb9a68da3408"
    )
