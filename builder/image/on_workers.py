"""Bringing a named image, or a recipe's latest build, to a worker."""

from dataclasses import replace

from builder.image.build_records import runnable_image
from builder.oci.model import Image
from builder.recipe.manifest import ServingRecipe
from builder.runners.redacted_log import WithRedactedLog
from builder.runners.site import ImageToRun, Target
from builder.runners.targets import site_of
from builder.runners.workers import Worker
from builder.support.context import Context
from builder.support.errors import BadInput


def image_to_run(recipe: ServingRecipe, ref: str | None, context: Context) -> ImageToRun:
    def open_image(prefer_pushed: bool) -> tuple[Image, str]:
        return runnable_image(recipe, ref, context, prefer_pushed)

    return ImageToRun(recipe.name, recipe.gpu, ref, open_image)


def open_target(
    recipe: ServingRecipe, ref: str | None, worker: Worker, context: Context, *, needs_gpu: bool = True
) -> Target:
    site = site_of(worker)
    if ref and not site.uses_image:
        raise BadInput("this runner uses what the machine has installed, not an image", hint="leave out --image")
    target = site.open(image_to_run(recipe, ref, context), context, needs_gpu)
    return replace(target, runner=WithRedactedLog(target.runner, context.cache))


def is_loaded_here(recipe: ServingRecipe, ref: str | None, worker: Worker, context: Context) -> bool:
    return site_of(worker).holds(image_to_run(recipe, ref, context), context)
