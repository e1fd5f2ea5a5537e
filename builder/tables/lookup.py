"""Which key aiter looks up for a batch, and which row it finds (`get_2stage_cfgs` in aiter/fused_moe.py)."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from builder.recipe.manifest import Manifest, MoeShape
from builder.runners.server.profile import Profile
from builder.tables.columns import ACT_TYPE, TOKEN
from builder.tables.rules import LookupRules, round_up
from builder.tables.table import Key

_FP8 = {"gfx942": "torch.float8_e4m3fnuz", "gfx950": "torch.float8_e4m3fn"}
_FP8_QUANT_TYPES = {"fp8-block": "per_1x128", "fp8-channel": "per_Token", "fp8-tensor": "per_Tensor"}


def lookup_key(shape: MoeShape, profile: Profile, gpu: str, compute_units: int, tokens: int, rules: LookupRules) -> Key:
    """The key on one GPU of the layout."""
    fused = 0 if "--disable-shared-experts-fusion" in profile.args else shape.fused_shared_experts
    if shape.quant == "mxfp4":
        weights = "torch.float4_e2m1fn_x2"
        q_type = "per_1x32"
    elif shape.quant == "none":
        weights = f"torch.{shape.dtype}"
        q_type = "No"
    else:
        weights = _FP8[gpu]
        q_type = _FP8_QUANT_TYPES[shape.quant]
    sizes = (
        compute_units,
        rules.bucket(tokens),
        shape.model_dim,
        shape.inter_dim_on(profile),
        shape.experts // profile.ep + fused,
        shape.topk
        + fused
        - (
            profile.ep > 1 and rules.ep_lowers_topk
        ),  # under expert parallelism aiter takes one off the top-k it is given
    )
    types = (
        f"ActivationType.{shape.activation}",
        f"torch.{shape.dtype}",
        weights,
        weights,
        f"QuantType.{q_type}",
    )
    return (*map(str, sizes), *types, "1", "0")


def required_keys(manifest: Manifest, rules: LookupRules) -> list[Key]:
    keys = (
        lookup_key(manifest.moe_shape, manifest.profiles[name], manifest.gpu, manifest.compute_units, tokens, rules)
        for name, required in manifest.required_tokens.items()
        for tokens in required
        if manifest.moe_shape
    )
    return list(dict.fromkeys(keys))


def _with(key: Key, place: int, value: str) -> Key:
    return (*key[:place], value, *key[place + 1 :])


class TunedKeys:
    """The merged tables, as aiter searches them."""

    def __init__(self, tables_by_identity: Mapping[Key, str], rules: LookupRules) -> None:
        self.rules = rules
        self._exact = {
            identity[:-1]: table
            for identity, table in tables_by_identity.items()
            if not identity[-1] or (rules.finds_tagged and identity[-1] != "flydsl_fallback")
        }
        self._any_activation: dict[Key, Key] = {}
        for key in self._exact if rules.any_activation else ():
            self._any_activation.setdefault(_with(key, ACT_TYPE, ""), key)

    def find(self, key: Key) -> Key | None:
        """The key of the row that aiter would use, or None for its heuristic."""
        for tier in (_with(key, TOKEN, str(tokens)) for tokens in self.rules.tried_for(int(key[TOKEN]))):
            if found := tier if tier in self._exact else self._any_activation.get(_with(tier, ACT_TYPE, "")):
                return found
        return None

    def table_of(self, key: Key) -> str | None:
        found = self.find(key)
        return self._exact[found] if found else None


class Bucket(NamedTuple):
    tokens: int
    key: Key
    table: str | None  # None where aiter falls to its heuristic


class Coverage(NamedTuple):
    profile: Profile
    buckets: tuple[Bucket, ...]

    @property
    def untuned(self) -> list[int]:
        return [bucket.tokens for bucket in self.buckets if bucket.table is None]


def coverage_of(shape: MoeShape, profiles: Iterable[Profile], manifest: Manifest, tuned: TunedKeys) -> list[Coverage]:
    def bucket(profile: Profile, tokens: int) -> Bucket:
        key = lookup_key(shape, profile, manifest.gpu, manifest.compute_units, tokens, tuned.rules)
        return Bucket(tokens, key, tuned.table_of(key))

    return [Coverage(profile, tuple(bucket(profile, tokens) for tokens in tuned.rules.buckets)) for profile in profiles]


def untuned_keys(coverage: Iterable[Coverage], rules: LookupRules) -> list[Key]:
    """What a tuner must time. A tier that borrows the row below it is left out."""
    buckets = [bucket for layout in coverage for bucket in layout.buckets if bucket.table is None]
    return list(dict.fromkeys(bucket.key for bucket in buckets if rules.needs_own_row(bucket.tokens)))


def unmet_requirements(manifest: Manifest, coverage: Iterable[Coverage]) -> list[str]:
    unmet = []
    for layout in coverage:
        required = {
            round_up(tokens, [bucket.tokens for bucket in layout.buckets])
            for tokens in manifest.required_tokens.get(layout.profile.name, ())
        }
        if lacking := sorted(required.intersection(layout.untuned)):
            unmet.append(
                f"{layout.profile.name} ({layout.profile.layout}) has no tuned row for tokens {', '.join(map(str, lacking))}"
            )
    return unmet
