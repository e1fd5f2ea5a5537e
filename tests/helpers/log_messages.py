"""Every message that a package's source can log, with a word in place of each value."""

import ast
import re

_LOGGERS = re.compile(r"(print_)?(warn(ing)?|info)(_once)?|error|exception|critical|print|log_info_on_rank0")


def _text(node):
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _text(node.left) + _text(node.right)
    return "7"


def log_messages(package, about):
    """The file and the text of each message in which the pattern `about` is found."""
    for file in sorted(package.rglob("*.py")):
        source = file.read_text()
        if not about.search(re.sub(r'"\s*f?"', "", source)):
            continue
        for call in ast.walk(ast.parse(source)):
            if not (isinstance(call, ast.Call) and call.args):
                continue
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
            if _LOGGERS.fullmatch(name):
                text = _text(call.args[-1 if name == "log_info_on_rank0" else 0])
                text = " ".join(re.sub(r"%[\d.]*[sdrf]", "7", text).split())
                if about.search(text):
                    yield str(file.relative_to(package)), text
