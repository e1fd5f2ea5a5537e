"""One image through a model's vision tower, as the server's warm-up sends it."""

from typing import Any

import torch

from . import made_up
from .blame import report
from .events import NotChecked, PassRun
from .hooks import sglangs
from .reporting import emit
from .state import state
from .tensors import GPU

_PATCHES = 12  # on each side: any usual merge size divides it


def _pixels(patcher: Any, config: Any) -> torch.Tensor:
    """In the layout that the first convolution takes. The model's own image processor is not at hand."""
    channels = patcher.in_channels
    kernel = tuple(patcher.kernel_size)
    side = getattr(config, "image_size", None)
    if len(kernel) == 3:
        shape: tuple[int, ...] = (_PATCHES**2, channels * kernel[0] * kernel[1] * kernel[2])
    elif isinstance(side, int):
        shape = (1, channels, side, side)
    else:
        shape = (_PATCHES**2, channels, *kernel)
    return torch.zeros(shape, device=GPU)


def _first_convolution(model: Any) -> Any:
    patchers = (module for module in model.modules() if getattr(module, "in_channels", None) == 3)
    return next((module for module in patchers if isinstance(getattr(module, "kernel_size", None), tuple)), None)


def encode_an_image(model: Any, config: Any) -> None:
    vision = getattr(config.hf_config, "vision_config", None)
    if vision is None or not config.is_multimodal or not hasattr(model, "get_image_feature"):
        return
    if (patcher := _first_convolution(model)) is None:
        emit(NotChecked("the vision tower: it has no convolution that shows the layout of its input"))
        return
    state.request = "image"
    state.has_failed = False
    grid = torch.tensor([[1, _PATCHES, _PATCHES]])
    pixels = made_up.mark(_pixels(patcher, vision), made_up.SHAPE)
    # A convolution that takes the pixels shows that their layout is right.
    patcher.register_forward_hook(lambda _, inputs, output: made_up.mark([inputs, output], made_up.SHAPE, False)[1])
    emit(PassRun("target", "VISION", _PATCHES**2))
    try:
        item = sglangs("MultimodalDataItem")(modality=sglangs("Modality").IMAGE, feature=pixels)
        item.model_specific_data = {"image_grid_thw": grid, "grid_thws": grid}
        with torch.no_grad():
            model.get_image_feature([item])
    except Exception as error:
        if not isinstance(error, AttributeError | KeyError) or "MultimodalDataItem" not in str(error):
            report(error)
        else:
            emit(NotChecked(f"the vision tower: it needs more of an image than its pixels: {error}"))
    state.request = None
