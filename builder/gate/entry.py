"""`dayzero smoke`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from builder.gate.report import SmokeReport
from builder.gate.smoke import SmokeOptions, not_run, run_smoke, smoke_image
from builder.image.latest_build import require_current_build
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import ReleaseRequirements
from builder.image.started_server import StartedServer
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.recipe.manifest import GATED_DEPTH, Manifest, profiles_named
from builder.recipe.manifest_reader import LIMIT_KEYS, with_limits
from builder.recipe.sources.opened_recipe import Recipe, open_recipe
from builder.runners.server.choice import ServerChoice
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Where
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.suggest import did_you_mean


def smoke(
    recipe: Recipe | None = None,
    *,
    quick: bool = False,
    profiles: Sequence[str] = (),
    depths: Sequence[int] = (),
    baseline_urls: Sequence[str] = (),
    log: str | Path | None = None,
    signatures: Sequence[str | Path] = (),
    allow_untuned: bool = False,
    limits: Mapping[str, float] | None = None,
    image: str | None = None,
    url: str | None = None,
    model_path: str | None = None,
    timeout: float = READY_SECONDS,
    request_timeout: float = REQUEST_SECONDS,
    where: Where = HERE,
    out: str | Path | None = None,
    workspace: str | Path | None = None,
    context: Context | None = None,
    share: Callable[[StartedServer], None] | None = None,
) -> SmokeReport:
    """Run the gate. With no recipe it is the one that `image` records, or else the workspace's default.

    `limits` has keys of a manifest's [smoke]. A missing GPU, engine or server gives "not-run", and is not raised.
    `share` gets each profile's own server before that is stopped, if no check has failed by then.
    """
    server = ServerChoice(image, url, model_path, timeout, request_timeout, where)
    _check_options(server, quick, profiles, depths, bool(baseline_urls or log))
    if unknown := (limits or {}).keys() - LIMIT_KEYS.keys():
        raise BadInput(f"there is no limit {min(unknown)!r}", hint=did_you_mean(min(unknown), LIMIT_KEYS))
    workers = workers_for(where)
    folder = Path(out) if out else None
    context = recipe.context if recipe else context or Context.from_environment()

    def options_for(served: Manifest | ReleaseRequirements) -> SmokeOptions:
        return SmokeOptions(
            quick=quick,
            image=image,
            workers=workers,
            url=url,
            baseline_urls=baseline_urls,
            log=Path(log) if log else None,
            profiles=profiles_named(served, list(dict.fromkeys(profiles))),
            model=model_path,
            depths=depths,
            signatures=list(map(Path, signatures)),
            allow_untuned=allow_untuned,
            ready_seconds=timeout,
            request_timeout=request_timeout,
            limits=with_limits(served.limits, limits or {}),
            out=folder,
            share=share,
        )

    if recipe is None and image and workers[0].uses_image:
        try:
            recorded = ImageRecord(open_image(parse_reference(image), context), image)
            requirements = requirements_of(recorded) if recorded.label("kind") else None
        except Unavailable as error:
            return not_run(image, error, quick=quick, out=folder)
        if requirements:
            return smoke_image(requirements, options_for(requirements), context)
        context.progress.say(f"{image} records no recipe, so the workspace's is used")
    recipe = recipe or open_recipe(workspace=workspace, context=context)
    if not (image or url) and workers[0].uses_image:
        require_current_build(recipe, to_publish=False)
    return run_smoke(recipe.inputs, options_for(recipe.manifest))


def _check_options(
    server: ServerChoice, quick: bool, profiles: Sequence[str], depths: Sequence[int], attaches: bool
) -> None:
    if any(depth < GATED_DEPTH for depth in depths):
        raise BadInput(
            f"the gate is for depth {GATED_DEPTH} and more",
            hint="a profile whose kernels stop below that says so under [[accept.depth]]",
        )
    if server.url and len(profiles) > 1:
        raise BadInput("--url is one server, which has one profile", hint="give --profile once")
    if server.url and quick:
        raise BadInput("--quick runs inside an image, not against --url", hint="leave one out")
    if attaches and not server.url:
        raise BadInput(
            "--baseline-url and --log go with --url",
            hint="without it, the gate starts the servers and keeps their logs",
        )
