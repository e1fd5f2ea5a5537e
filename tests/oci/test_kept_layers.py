"""A registry's layers are fetched once, however the first download ends."""

import random

import pytest

from builder.oci.model import Descriptor
from builder.oci.reference import parse_reference
from builder.oci.registry import RegistryStore
from builder.support.errors import CheckFailed
from tests.helpers.servers import serving

pytestmark = pytest.mark.quick

DATA = random.Random(0).randbytes(6_000_000)
LAYER = Descriptor.of("", DATA)


@pytest.fixture
def starts():
    """The first byte of each download."""
    return []


@pytest.fixture
def store(context, starts):
    def registry(request):
        if request.path == "/v2/":
            return request.reply(200)
        starts.append(int(request.headers.get("Range", "bytes=0-")[6:-1]))
        return request.reply(206 if starts[-1] else 200, DATA[starts[-1] :])

    with serving(registry) as host:
        yield RegistryStore(parse_reference(f"{host}/base"), context)


def cut_short(store):
    chunks = store.read_blob(LAYER)
    next(chunks)
    chunks.close()


def test_a_second_reader_fetches_nothing(store, starts):
    assert [b"".join(store.read_blob(LAYER)) for _ in range(2)] == [DATA, DATA]
    assert starts == [0]


def test_a_later_run_goes_on_where_one_was_cut(store, starts):
    cut_short(store)
    assert [b"".join(store.read_blob(LAYER)) for _ in range(2)] == [DATA, DATA]
    assert starts[0] == 0 and 0 < starts[1] < len(DATA) and len(starts) == 2


def test_two_readers_at_once_both_get_it_whole(store):
    first = store.read_blob(LAYER)
    head = next(first)
    assert b"".join(store.read_blob(LAYER)) == DATA == head + b"".join(first)


def test_a_damaged_part_is_refused_and_dropped(store, context):
    cut_short(store)
    (part,) = context.cache.root.glob("blobs/sha256/*.partial")
    part.write_bytes(b"damage")
    with pytest.raises(CheckFailed, match="not what its hash says"):
        b"".join(store.read_blob(LAYER))
    assert b"".join(store.read_blob(LAYER)) == DATA


def test_a_cache_that_takes_no_more_stops_nothing(store, context):
    (context.cache.blob_path(LAYER.digest[7:] + ".partial").parent).mkdir(parents=True)
    context.cache.blob_path(LAYER.digest[7:] + ".partial").symlink_to("/dev/full")
    assert b"".join(store.read_blob(LAYER)) == DATA
    assert context.cache.find_blob(LAYER.digest[7:]) is None
