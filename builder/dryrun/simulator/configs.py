"""A model type that transformers does not know, whose own config class is remote code that may not run."""

import functools
import re
from collections.abc import Callable
from typing import Any

from .events import UnknownModelType
from .hooks import hooks
from .reporting import emit
from .state import state

_UNKNOWN_TYPE = re.compile(r"has model type `([^`]+)` but Transformers does not recognize this architecture")


@functools.cache
def _plain_class(model_type: str) -> Any:
    from transformers import AutoConfig, PretrainedConfig

    state.has_generic_config = True

    def __init__(self: Any, **values: Any) -> None:
        for name, value in values.items():
            if name.endswith(("text_config", "vision_config")) and isinstance(value, dict):
                values[name] = PretrainedConfig(**value)
        PretrainedConfig.__init__(self, **values)

    def __reduce__(self: Any) -> Any:
        return _plain_config, (model_type,), vars(self)

    members = {"model_type": model_type, "__init__": __init__, "__reduce__": __reduce__}
    plain = type("PlainConfig", (PretrainedConfig,), members)
    AutoConfig.register(model_type, plain)
    return plain


def _plain_config(model_type: str) -> Any:
    return _plain_class(model_type)()


def _get_config(get: Callable[..., Any]) -> Callable[..., Any]:
    if "hf_transformers" not in get.__module__:
        return get

    @functools.wraps(get)
    def get_config(*args: Any, **kwargs: Any) -> Any:
        try:
            return get(*args, **kwargs)
        except ValueError as error:
            if not (unknown := _UNKNOWN_TYPE.search(str(error))):
                raise
        emit(UnknownModelType(unknown[1], f"The checkpoint {unknown[0]}"))
        _plain_class(unknown[1])
        return get(*args, **kwargs)

    return get_config


def install() -> None:
    hooks["get_config"] = _get_config
