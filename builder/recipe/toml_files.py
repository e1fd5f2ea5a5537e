"""Reading a TOML file as people save it."""

import json
from pathlib import Path
from typing import Any

import tomli

from builder.support.errors import BadInput
from builder.support.files import MB, decode_verbatim, read_limited, require_utf8

MAX_TOML_SIZE = 1 * MB


def read_toml(path: Path) -> dict[str, Any]:
    text = decode_verbatim(read_limited(path, MAX_TOML_SIZE), path).replace("\r\n", "\n").replace("\r", "\n")
    try:
        data = tomli.loads(text)
        values = json.dumps(data, ensure_ascii=False, default=str)
    except (ValueError, RecursionError) as error:
        require_utf8(text, path)  # in GBK, half of a character can read as a backslash
        raise BadInput(
            f"{path} is not valid TOML: {error}", hint="correct the syntax; text needs plain quotes"
        ) from error
    require_utf8(values, path)  # a comment may be in any encoding
    return data
