"""`dayzero deploy`. It applies nothing."""

from dataclasses import dataclass
from typing import Literal, get_args

from builder.deploy.compose import compose_file, compose_steps
from builder.deploy.kubernetes import kubernetes_objects, kubernetes_steps, with_a_claim
from builder.deploy.service import MAX_NAME, NAME, name_from, service_of
from builder.deploy.yaml_text import yaml_text
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import ReleaseRequirements
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.registry import RegistryStore
from builder.oci.stores import open_image
from builder.release.attached import attached_evidence
from builder.release.protection import is_candidate
from builder.release.published import published_status
from builder.runners.container_settings import SERVER_PORT
from builder.runners.kubernetes.pod import options_from, require_name
from builder.runners.server.command import is_folder_path, server_command
from builder.runners.server.profile import Profile
from builder.runners.workers import HERE, Where
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.json_records import JsonRecord
from builder.support.suggest import did_you_mean

Platform = Literal["compose", "kubernetes"]
PLATFORMS: tuple[Platform, ...] = get_args(Platform)
_LAST_PORT = 65535


@dataclass(frozen=True)
class Deployment(JsonRecord):
    name: str
    image: str
    profile: str
    is_release: bool
    text: str  # the YAML


def _check_options(to: str, name: str | None, port: int, key_secret: str | None, where: Where) -> None:
    if to not in PLATFORMS:
        raise BadInput(f"--to is {to!r}", hint=f"give {' or '.join(PLATFORMS)}")
    if name is not None and not NAME.fullmatch(name):
        raise BadInput(
            f"--name is {name[:80]!r}, which is no valid name",
            hint=f"use up to {MAX_NAME} small letters, digits and `-`, and begin with a letter",
        )
    if not 1 <= port <= _LAST_PORT:
        raise BadInput(f"--port is {port}", hint=f"give 1 to {_LAST_PORT}")
    if key_secret is not None:
        require_name(key_secret, "--key-secret")
    if to == "compose" and (key_secret or where.has_kubernetes_options):
        raise BadInput("the Kubernetes options go with --to kubernetes", hint="leave them out")


def _profile_of(requirements: ReleaseRequirements, name: str | None, image: str) -> Profile:
    profiles = requirements.profiles
    if not profiles:
        raise BadInput(f"{image} has no serve profile", hint="add one under [profiles], and ship it again")
    if name is None:
        return next(iter([*requirements.gated_profiles, *profiles.values()]))
    if name not in profiles:
        raise BadInput(f"{image} has no profile {name!r}", hint=did_you_mean(name, profiles))
    return profiles[name]


def _why_no_release(
    recorded: ImageRecord, reference: RegistryReference, profile: Profile, context: Context
) -> list[str]:
    evidence = attached_evidence(RegistryStore(reference, context), recorded.image.digest)
    causes = published_status(recorded, reference, evidence, evidence, context.cache).lines()
    if (kind := recorded.label("kind")) != "complete":
        causes.append(f"it is a {kind} image")
    if is_candidate(reference):
        causes.append("it is a candidate, which `dayzero promote` releases")
    if profile.on_cpu:
        causes.append(f"the profile {profile.name} is for the CPU, so no release needs its gate")
    return causes


def deploy(
    image: str,
    *,
    to: Platform,
    profile: str | None = None,
    model_path: str | None = None,
    name: str | None = None,
    port: int = SERVER_PORT,
    key_secret: str | None = None,
    no_key: bool = False,
    allow_unreleased: bool = False,
    where: Where = HERE,
    context: Context | None = None,
) -> Deployment:
    """The files that serve a profile of a published image, as the gate served it. `where` has the pod's options."""
    context = context or Context.from_environment()
    _check_options(to, name, port, key_secret, where)
    options = options_from(where)
    reference = parse_reference(image)
    if not isinstance(reference, RegistryReference):
        raise BadInput(f"{image} is not in a registry", hint="publish it first, and give the name that it got")
    recorded = ImageRecord(open_image(reference, context), image).require_ours()
    if recorded.label("kind") == "layer-only":
        raise BadInput(f"{image} is a layer-only image, which cannot run", hint="build it where the base is in reach")
    requirements = requirements_of(recorded)
    served = _profile_of(requirements, profile, image)
    causes = _why_no_release(recorded, reference, served, context)
    if causes and not allow_unreleased:
        raise CheckFailed(
            f"{image} is not a release", details=causes, hint="gate and release it, or add --allow-unreleased"
        )
    model = model_path or requirements.model
    serving = server_command(served, model)
    if not (serving.takes_a_key or no_key):
        raise BadInput(
            f"the profile {served.name} has several tokenizer workers, and with those sglang takes no API key",
            hint="add --no-key, and put a gateway that checks one before it",
        )
    pinned = str(reference.pinned(recorded.image.digest))
    name = name or name_from(f"{requirements.name}-{served.name}")
    service = service_of(name, pinned, serving, has_key=not no_key)
    if to == "compose":
        draft = served.value_of("--speculative-draft-model-path")
        uses_hub = not all(map(is_folder_path, filter(None, [model, draft])))
        documents = [compose_file(service, port, uses_hub=uses_hub)]
        steps = compose_steps(service, uses_hub=uses_hub)
    else:
        options = with_a_claim(options, service)
        key_secret = key_secret or f"{name}-key"
        documents = [*kubernetes_objects(service, options, port, key_secret)]
        steps = kubernetes_steps(service, options, key_secret)
    hardware = "the CPU" if served.on_cpu else requirements.gpu
    comments = [f"{model} with the profile {served.name} ({served.layout}) on {hardware}, from {reference}."]
    if causes:
        comments.append("THIS IS NOT A RELEASE.")
    if model != requirements.model:
        comments.append(f"The image was made for {requirements.model}. These weights have not been compared with it.")
    comments += [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    return Deployment(name, pinned, served.name, not causes, yaml_text(comments, documents))
