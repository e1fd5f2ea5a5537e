"""Which wheels a recipe's packages need, beside what the base has. What the base has is kept wherever it will do."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import resolvelib
from packaging.requirements import Requirement

from builder.recipe.lock import LockedWheel
from builder.recipe.sources.base_python import BasePython, Distribution, name_of, requirements_in
from builder.recipe.sources.gpu_packages import ROCM_BUILDS, as_installed
from builder.recipe.sources.package_wheels import WheelTarget, best_wheel, text_in, wheel_file, wheel_from_git
from builder.support.context import Context
from builder.support.errors import CheckFailed, Unavailable

MAX_VERSIONS_TRIED = 12
_MAX_ROUNDS = 2000


@dataclass(frozen=True)
class _Choice:
    distribution: Distribution
    wheel: LockedWheel | None  # None for what the base has
    extras: frozenset[str] = frozenset()


class _Provider(resolvelib.AbstractProvider[Requirement, _Choice, tuple[str, frozenset[str]]]):
    """As in pip, NAME[extra] is a package of its own, which needs NAME at the same version."""

    def __init__(self, python: BasePython, may_replace: Callable[[str], bool], context: Context) -> None:
        self._python = python
        self._may_replace = may_replace
        self._context = context
        self._fetch = cache(self._fetched)
        self._urls: dict[str, str] = {}

    def identify(self, requirement_or_candidate: Requirement | _Choice) -> tuple[str, frozenset[str]]:
        if isinstance(each := requirement_or_candidate, _Choice):
            return each.distribution.name, each.extras
        if each.url:
            self._urls[name_of(each)] = each.url
        return name_of(each), frozenset(each.extras)

    def get_preference(self, identifier: Any, resolutions: Any, candidates: Any, information: Any, **_: Any) -> Any:  # type: ignore[override]
        is_exact = any(
            each.requirement.url or "==" in str(each.requirement.specifier) for each in information[identifier]
        )
        return not is_exact, identifier[0], sorted(identifier[1])

    def _fetched(self, name: str, clauses: str, url: str | None) -> _Choice | None:
        if url and url.startswith("git+"):
            wheel: LockedWheel | None = wheel_from_git(url, self._context)
        else:
            target = WheelTarget(self._python.version, self._python.platforms)
            wheel = best_wheel(f"{name} @ {url}" if url else name + clauses, target, self._context)
        if wheel is None:
            return None
        if wheel.name != name:
            raise CheckFailed(f"{url} holds {wheel.name}, and not {name}", hint=f'write "{wheel.name} @ {url}"')
        return _Choice(
            Distribution(name, wheel.version, "", text_in(wheel_file(wheel, self._context), "METADATA")), wheel
        )

    def _versions(self, name: str, wanted: Sequence[Requirement]) -> Iterator[_Choice]:
        url = self._urls.get(name)
        if not url and (installed := as_installed(name, self._python.installed)):
            yield _Choice(installed, None)
        if ROCM_BUILDS.fullmatch(name) and not self._may_replace(name):
            return
        clauses = sorted({str(clause) for requirement in wanted for clause in requirement.specifier})
        exact = [clause for clause in clauses if re.fullmatch(r"==[^*]+", clause)][:1]
        for _ in range(1 if url or exact else MAX_VERSIONS_TRIED):
            if (choice := self._fetch(name, ",".join(exact or clauses), url)) is None:
                return
            yield choice
            clauses.append(f"!={choice.distribution.version}")

    def find_matches(self, identifier: Any, requirements: Any, incompatibilities: Any) -> Any:
        name, extras = identifier
        keys = {identifier, (name, frozenset[str]())}
        wanted = [each for key in keys if key in requirements for each in requirements[key]]
        refused = list(incompatibilities[identifier])

        def matches() -> Iterator[_Choice]:
            for found in self._versions(name, wanted):
                choice = _Choice(found.distribution, found.wheel, extras)
                if choice not in refused and all(self.is_satisfied_by(each, choice) for each in wanted):
                    yield choice

        return matches

    def is_satisfied_by(self, requirement: Requirement, candidate: _Choice) -> bool:
        if requirement.url:
            return candidate.wheel is not None and candidate.wheel.url == requirement.url
        return candidate.distribution.satisfies(requirement)

    def get_dependencies(self, candidate: _Choice) -> list[Requirement]:
        """Not those of what the base has: its makers left some out on purpose, such as NVIDIA's."""
        own = candidate.distribution
        listed = requirements_in(own.metadata)
        if candidate.extras:
            more = [
                each for each in listed if self._python.wants(each, candidate.extras) and not self._python.wants(each)
            ]
            return [Requirement(f"{own.name}=={own.version}"), *more]
        return [each for each in listed if self._python.wants(each)] if candidate.wheel else []


def _why_not(causes: Sequence[Any], python: BasePython, context: Context) -> CheckFailed | Unavailable:
    def asker(cause: Any) -> str:
        return f"{cause.parent.distribution.name} {cause.parent.distribution.version}" if cause.parent else "the recipe"

    names = sorted({name_of(cause.requirement) for cause in causes})
    held: Mapping[str, Distribution | None] = {name: as_installed(name, python.installed) for name in names}
    details = list(dict.fromkeys(f"{asker(cause)} needs {cause.requirement}" for cause in causes))
    details += [f"the base has {name} {each.version}" for name, each in held.items() if each]
    if rocm := [name for name in names if ROCM_BUILDS.fullmatch(name)]:
        return CheckFailed(
            f"python.packages would put an index's {rocm[0]} in the place of the base's ROCm build",
            details=details,
            hint='choose versions that fit the base; or, if it is meant, name it in python.packages and accept the kind "replaces-rocm"',
        )
    if context.offline:
        return Unavailable(
            f"no wheel of {', '.join(names)} in DAYZERO_MIRROR fits, and --offline is set", details=details
        )
    return CheckFailed(
        f"no wheel of {', '.join(names)} fits, for Python {python.version} on {python.platforms[0]}",
        details=details,
        hint="check the name and version. A package with no wheel can come from git if it is pure Python; one that must be compiled needs --method source",
    )


def resolve(
    asked: Sequence[Requirement], python: BasePython, may_replace: Callable[[str], bool], context: Context
) -> list[LockedWheel]:
    wanted = [requirement for requirement in asked if python.wants(requirement)]
    named = set(map(name_of, wanted))
    provider = _Provider(python, lambda name: name in named and may_replace(name), context)
    try:
        with context.progress.task("resolving the Python packages"):
            for requirement in wanted:
                provider.identify(requirement)
            result = resolvelib.Resolver(provider, resolvelib.BaseReporter()).resolve(wanted, _MAX_ROUNDS)
    except resolvelib.ResolutionImpossible as error:
        raise _why_not(list(error.causes), python, context) from error
    except resolvelib.ResolutionTooDeep as error:
        raise CheckFailed("python.packages takes too long to resolve", hint="give exact versions") from error
    wheels = {choice.wheel for choice in result.mapping.values() if choice.wheel and not choice.extras}
    return sorted(wheels, key=lambda wheel: wheel.name)
