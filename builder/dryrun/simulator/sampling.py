"""Whether the code that verifies drafts looks at a request's temperature."""

import sys
from typing import Any

from .events import VerifyReadTemperature
from .hooks import hooks
from .reporting import callers, emit
from .state import in_sglang, state


def _is_verifying(reader: Any) -> bool:
    """A draft may be sampled while its verification is greedy, so the draft's own reads do not count."""
    file = in_sglang(reader.f_code.co_filename) or ""
    return "/speculative/" in file and any("verify" in frame.f_code.co_name for frame, _ in callers())


def _sampling_batch_info(info_class: Any) -> Any:
    def get_attribute(info: Any, name: str) -> Any:
        if name == "temperatures" and state.request == "sampled" and _is_verifying(sys._getframe(1)):
            emit(VerifyReadTemperature())
        return object.__getattribute__(info, name)

    info_class.__getattribute__ = get_attribute
    return info_class


def install() -> None:
    hooks["SamplingBatchInfo"] = _sampling_batch_info
