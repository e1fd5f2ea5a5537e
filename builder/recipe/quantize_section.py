"""`[quantize]`: how the recipe's checkpoint is made."""

from dataclasses import dataclass
from typing import Literal

QUARK_VERSION = "0.13"
Scheme = Literal["mxfp4", "mxfp6", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_mxfp6_e2m3", "fp8", "ptpc_fp8"]
# By our name, Quark's. Its own `fp8` needs calibrated input scales, and file to file it writes none.
SCHEMES = {
    **{name: name for name in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_mxfp6_e2m3", "ptpc_fp8")},
    "mxfp6": "mxfp6_e2m3",
    "fp8": "ptpc_fp8",
}


@dataclass(frozen=True)
class QuantizeSettings:
    source: str | None = None  # a hub id, or an absolute path
    scheme: str = "mxfp4"
    template: str | None = None
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    quark: str | None = None

    @property
    def hub_id(self) -> str | None:
        return None if not self.source or self.source.startswith("/") else self.source
