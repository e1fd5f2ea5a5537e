"""The candidates: the present profile with each layout, draft depth and value of the flags that the user lists."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from builder.image.requirements.servers import own_depth
from builder.recipe.manifest import GATED_DEPTH, Manifest
from builder.runners.server.benchmark_switches import refuse_switches, switches_in
from builder.runners.server.profile import GPUS_IN_A_NODE, Profile, Speculation
from builder.support.errors import BadInput
from builder.support.secrets import is_secret, secret_flag_in

Aim = Literal["throughput", "single-stream"]
MAX_CANDIDATES = 256
MAX_DEPTH = 64
# The best depth falls with the batch: from 7 at one request to 3 at 64 (sglang PR 22246).
DEPTHS = {"throughput": (0, 2, 3, 5), "single-stream": (0, 3, 4, 5, 7)}
_SPLITS_ATTENTION = "--enable-dp-attention"
_ATTENTION_DP = "--attn-dp-size"  # from sglang 1.0
_SEARCHED = re.compile(
    r"--((tp|dp|ep|attn-dp)(-size)?|(tensor|data|expert)-parallel-size|enable-dp-attention"
    r"|speculative-num-(steps|draft-tokens)|model(-path)?|host|port)"
)


class Varied(NamedTuple):
    name: str  # a flag with its dashes, or a variable
    values: tuple[str | bool, ...]  # True and False for a flag that takes none


class ModelTraits(NamedTuple):
    has_experts: bool = False
    has_mtp: bool = False
    has_attention_dp_size: bool = False  # of its sglang


class CandidateProfile(NamedTuple):
    name: str  # as people read it
    profile: Profile  # its own name is fit for a file


def parse_varied(text: str) -> Varied:
    name, equals, listed = text.strip().partition("=")
    values = tuple(dict.fromkeys(value.strip() for value in listed.split(",")))
    is_variable = bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name))
    flag = f"--{name.lstrip('-')}"
    is_named_well = is_variable or re.fullmatch(r"--[a-z][a-z0-9-]*", flag)
    if not is_named_well or ((equals or is_variable) and not all(re.fullmatch(r"[^\x00-\x1f]+", v) for v in values)):
        raise BadInput(
            "a --vary cannot be read",
            hint="write FLAG=A,B, or VARIABLE=A,B, or FLAG alone for one that is on or off",
        )
    if _SEARCHED.fullmatch(flag):
        raise BadInput(
            f"--vary cannot take {flag}", hint="the search varies the layout and the depth: see --tp and --depths"
        )
    if any(is_secret(name, value) if is_variable else secret_flag_in([flag, value]) for value in values):
        raise BadInput(f"--vary gives {name} a secret, which would end up in the manifest", hint="leave it out")
    return Varied(name if is_variable else flag, values if equals else (False, True))


def _without(args: Sequence[str], flag: str) -> tuple[str, ...]:
    """Nor its values, which are the words up to the next flag."""
    kept = []
    is_its_own = False
    for word in args:
        if word.startswith("--"):
            is_its_own = word.partition("=")[0] == flag
        if not is_its_own:
            kept.append(word)
    return tuple(kept)


def _with_value(profile: Profile, name: str, value: str | bool) -> Profile:
    """A profile that has this value already stays as it is, so that it is known for the present one."""
    if not name.startswith("--"):
        return replace(profile, env={**profile.env, name: str(value)})
    if value == (name in profile.args if isinstance(value, bool) else profile.value_of(name)):
        return profile
    words = {True: (name,), False: ()}[value] if isinstance(value, bool) else (name, value)
    return replace(profile, args=(*_without(profile.args, name), *words))


def _layouts(present: Profile, aim: Aim, sizes: Sequence[int], model: ModelTraits) -> Iterator[Profile]:
    yield present
    if present.on_cpu:
        return
    plain = _with_value(present, _SPLITS_ATTENTION, False)
    plain = replace(plain, args=_without(plain.args, _ATTENTION_DP))
    for tp in sizes:
        replicas = GPUS_IN_A_NODE // tp if aim == "throughput" else 1
        for ep in dict.fromkeys([1, tp] if model.has_experts else [1]):
            layout = replace(plain, tp=tp, dp=replicas, ep=ep)
            yield layout
            if aim != "throughput" or not model.has_experts or tp == 1:
                continue
            if model.has_attention_dp_size:
                yield _with_value(layout, _ATTENTION_DP, str(tp))
            elif replicas == 1:  # before 1.0, `dp` is either the one or the other
                yield _with_value(replace(layout, dp=tp), _SPLITS_ATTENTION, True)


def _speculating(present: Profile, manifest: Manifest, model: ModelTraits) -> Profile | None:
    """A profile that shows how to speculate: one of the recipe's, or else with the model's own MTP layer."""
    for profile in (present, *manifest.profiles.values()):
        if profile.speculation and profile.on_cpu == present.on_cpu:
            return profile
    return replace(present, speculation=Speculation(1, 1, 2)) if model.has_mtp else None


def _depths(present: Profile, aim: Aim, asked: Sequence[int], manifest: Manifest, can_speculate: bool) -> list[int]:
    if any(asked) and not can_speculate:
        raise BadInput(
            f"--depths needs a way to speculate, and no profile of {manifest.path.name} has one",
            hint="give a profile `speculation`, or leave the option out",
        )
    depths = asked or [own_depth(present), *(DEPTHS[aim] if can_speculate else ())]
    if manifest.accept.reason_for_depth(present.name):  # its kernels can do no more
        depths = [depth for depth in depths if 0 < depth < GATED_DEPTH]
    return list(dict.fromkeys(depths))


def _at_depth(profile: Profile, depth: int, present: Profile, speculating: Profile | None) -> Profile:
    if depth == own_depth(present):
        return profile
    if not depth or speculating is None or speculating.speculation is None:
        return replace(profile, speculation=None)
    for flag in (word.partition("=")[0] for word in speculating.args if word.startswith("--speculative-")):
        value = speculating.value_of(flag)
        profile = _with_value(profile, flag, True if value is None or value.startswith("--") else value)
    return replace(profile, speculation=replace(speculating.speculation, steps=depth, draft_tokens=depth + 1))


def _name_of(profile: Profile, varied: Sequence[Varied]) -> str:
    parts = [] if profile.on_cpu else [profile.layout]
    parts.append(f"depth {own_depth(profile)}" if profile.speculation else "no speculation")
    for name, values in varied:
        if isinstance(values[0], bool):
            parts += [name] if name in profile.args else []
        elif (value := profile.value_of(name) if name.startswith("--") else profile.env.get(name)) is not None:
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def _distance(profile: Profile, present: Profile) -> int:
    return sum(getattr(profile, part) != getattr(present, part) for part in ("layout", "speculation", "args", "env"))


def _combinations(varied: Sequence[Varied]) -> list[tuple[str | bool, ...]]:
    """One more than can be tried is enough to refuse them."""
    return list(itertools.islice(itertools.product(*(each.values for each in varied)), MAX_CANDIDATES + 1))


def candidates_for(
    present: Profile,
    manifest: Manifest,
    aim: Aim,
    model: ModelTraits,
    *,
    tp: Sequence[int] = (),
    depths: Sequence[int] = (),
    varied: Sequence[Varied] = (),
) -> list[CandidateProfile]:
    """The present profile first, and then those that are most like it."""
    if any(size not in (1, 2, 4, 8) for size in tp) or any(not 0 <= depth <= MAX_DEPTH for depth in depths):
        raise BadInput(
            "--tp or --depths is out of range", hint=f"--tp takes 1, 2, 4 and 8, and --depths 0 to {MAX_DEPTH}"
        )
    speculating = _speculating(present, manifest, model)
    layouts = [
        each for each in _layouts(present, aim, tp or (8, 4, 2, 1), model) if not tp or each.tp in tp or each.on_cpu
    ]
    all_depths = _depths(present, aim, depths, manifest, speculating is not None)
    by_name = {_name_of(present, varied): present}
    for layout, depth, values in itertools.product(layouts, all_depths, _combinations(varied)):
        profile = _at_depth(layout, depth, present, speculating)
        for each, value in zip(varied, values, strict=True):
            profile = _with_value(profile, each.name, value)
        refuse_switches(switches_in(profile), "--vary")
        by_name.setdefault(_name_of(profile, varied), profile)
        if len(by_name) > MAX_CANDIDATES:
            raise BadInput(
                f"there are over {MAX_CANDIDATES} candidates", hint="narrow them with --tp and --depths, or vary less"
            )
    ordered = sorted(by_name.items(), key=lambda pair: _distance(pair[1], present))
    return [
        CandidateProfile(name, replace(profile, name=f"candidate-{number}"))
        for number, (name, profile) in enumerate(ordered, 1)
    ]
