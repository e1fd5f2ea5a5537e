import gzip
import hashlib
import io
import random
import tarfile

import pytest

from builder.oci.layer import MAX_STORED_SIZE, LayerEntry, packed, write_tar
from builder.oci.tar_stream import UNREADABLE, TarStream

pytestmark = pytest.mark.quick


def test_the_compressor_gives_the_released_bytes():
    tar = write_tar([LayerEntry("/a", data=b"".join(b"%d\n" % n**3 for n in range(100_000)))])
    assert len(tar) > MAX_STORED_SIZE and gzip.decompress(packed(tar)) == tar
    assert hashlib.sha256(packed(tar)).hexdigest() == "a9f7ae6166f23f21967ce0dcf48bb4c71148284d6f252e8f3e495591f54138bf"


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_a_layer_is_read_as_tarfile_reads_it_however_it_is_cut_up(form):
    chance = random.Random(form)
    for _ in range(25):
        with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=form) as archive:
            for _ in range(chance.randrange(1, 9)):
                depth = chance.randrange(1, 8 if form == tarfile.USTAR_FORMAT else 40)
                info = tarfile.TarInfo("/".join("".join(chance.choices("abé \udcff", k=9)) for _ in range(depth)))
                info.type = chance.choice([tarfile.REGTYPE, tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE])
                info.uid = chance.choice([0, 7, 2**20 if form == tarfile.USTAR_FORMAT else 2**31])
                info.linkname = info.name[: 50 if form == tarfile.USTAR_FORMAT else None] * info.issym()
                info.size = chance.choice([0, 1, 512, 3000]) * info.isfile()
                archive.addfile(info, io.BytesIO(chance.randbytes(info.size)))
        tar = output.getvalue()
        with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
            wanted = [
                (m.name, m.uid, m.linkname, m.size % 2 == 0 and m.isfile() and archive.extractfile(m).read())
                for m in archive
            ]
        data = chance.choice([tar, gzip.compress(tar), gzip.compress(tar[:700]) + gzip.compress(tar[700:])])
        step = chance.choice([1, 100, 513, 10**6])
        stream = TarStream(iter([data[start : start + step] for start in range(0, len(data), step)]))
        assert [
            (m.name.rstrip("/"), m.uid, m.link, m.size % 2 == 0 and m.type == b"0" and stream.content(m))
            for m in stream
        ] == wanted


@pytest.mark.parametrize(
    "damage",
    [lambda tar: tar[:1500], lambda tar: tar[:100], lambda tar: b"x" * 2000, lambda tar: gzip.compress(tar)[:60]],
)
def test_a_damaged_layer_is_not_read_as_a_shorter_one(damage):
    with pytest.raises(UNREADABLE):
        list(TarStream(iter([damage(write_tar([LayerEntry("/a", data=bytes(range(256)) * 20)]))])))
