"""Real releases, downloaded once and checked against the hashes here."""

import re
import zipfile

from packaging.version import Version

from builder.recipe.lock import Wheel
from builder.recipe.sources.wheels import fetch_wheel, wheel_tree
from builder.recipe.upstreams import AITER, SGLANG
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.files import content_key
from tests.helpers.tools import TOOLS

SHARED_CACHE = TOOLS / "cache"
_SGLANG_HASHES = {
    "0.5.14": "4fe16056b45c8aca00f5f90ceb174dc3a62a3f5dccf159c791370795cd00fc99",
    "0.5.15": "21492759b4b99e117bd81610f633422f3fdae2896c2cde6931eab886deccc44f",
    "0.5.15.post1": "8e182e1c449197cb6f98716a7cf432a3ea7af78c172f9b840ab28ad9e6cda9b4",
    "0.5.16": "d5f345a18953dd35df568ac56bdcb7f5ee910ab39efea4469b714556d1070713",
    "0.5.17": "575e38f5683624ded3b4bb267f637a098e5ed37d13a1d1ff5ea09bd781a04d16",
    "0.5.23": "00b3cd5b265ac76c64185fbb6b95424f324ddd9f428d0306b77bc9db9d859937",
    "1.0.1": "c466be135c27d0366d0f9ccc00ba4a6e6cd01b0edfe7e43a1e1955cf5c1da0f0",
}
NEWEST = max(_SGLANG_HASHES, key=Version)
WHEELS = {
    release: Wheel(f"sglang-{release}-cp311-cp311-manylinux_2_34_x86_64.whl", sha256)
    for release, sha256 in _SGLANG_HASHES.items()
}
AITER_WHEEL = Wheel(
    "amd_aiter-0.1.7.post2.dev18-py3-none-any.whl", "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
)
CONTEXT = Context(Cache(SHARED_CACHE))


def sglang_wheel(release="0.5.14"):
    return fetch_wheel(WHEELS[release], CONTEXT)


def sglang_tree(release="0.5.14"):
    return wheel_tree(SGLANG, WHEELS[release], CONTEXT)


def aiter_tree():
    return wheel_tree(AITER, AITER_WHEEL, CONTEXT)


def unpacked_aiter(folder):
    """Its Python and tables, with the few sources that tests read."""
    wanted = re.compile(
        r"aiter/.*\.(py|csv|json)|aiter_meta/csrc/(include/\w+\.h|cpp_itfs/.*|py_itfs_cu/gemm_common\.cu|ck_gemm_a8w8_blockscale/.*\.py)"
    )
    with zipfile.ZipFile(fetch_wheel(AITER_WHEEL, CONTEXT)) as wheel:
        wheel.extractall(folder, filter(wanted.fullmatch, wheel.namelist()))
    return folder


def mirror_of(folder, *releases):
    folder.mkdir(parents=True, exist_ok=True)
    for release in releases:
        (folder / WHEELS[release].filename).symlink_to(sglang_wheel(release))
    return folder


def release_key(release):
    return content_key("sglang", release)
