from types import SimpleNamespace

import pytest

from builder.audit.shapes import shape_behind
from builder.recipe.manifest import MoeShape
from builder.runners.server.profile import Profile
from builder.tables.lookup import lookup_key
from builder.tables.rules import JUNE_2026_RULES

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("tp", "pad_to"), [(8, 128), (4, None)])
def test_the_padding_is_found_where_the_recorded_keys_show_it(tp, pad_to):
    profile = Profile("one", tp)
    sglangs = MoeShape(4096, 1536, 128, 8, "mxfp4", pad_to=128)
    key = lookup_key(sglangs, profile, "gfx950", 256, 16, JUNE_2026_RULES)
    layout = SimpleNamespace(profile=profile, buckets=[SimpleNamespace(key=key, tokens=16)])
    checkpoint = SimpleNamespace(number=lambda *names: 1536)
    found = shape_behind([("target", layout)], checkpoint, SimpleNamespace(gpu="gfx950", compute_units=256))
    assert (found.inter_dim, found.pad_to) == (1536, pad_to)
