"""Finding a credential in a file. Source code speaks of passwords all the time, so there only a literal counts."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from builder.support.files import decode_text, sha256
from builder.support.secrets import is_secret_by_name, tokens_in

_LOGIN_FILE = re.compile(
    r"""(?:.*/)?(?:
        [^/]*\.env | \.env\.(?!example$|sample$|template$)[^/]+ | [._]netrc | \.git-credentials | \.pypirc | \.pgpass
      | \.aws/credentials | \.docker/config\.json | \.kube/config | huggingface/(?:token|stored_tokens)
      | [^/]+\.(?:p12|pfx|jks|keytab)
    )""",
    re.VERBOSE | re.IGNORECASE,
)
# In these, and in files with no ending, a value needs no quotes.
_SETTINGS_FILES = ("", ".conf", ".cfg", ".ini", ".properties", ".yaml", ".yml", ".sh", ".bash", ".local", ".txt")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{3,80})["']?\]?[ \t]*[=:][ \t]*(["']?)([^\s"',;]{6,200})\2(?![^\s,;)}\]])"""
)
_URL_PASSWORD = re.compile(r"""://[^/\s"':@]*:([^/\s"'@]+)@""")
_ABOUT_LOGINS = re.compile(r"pass|secret|token|key|auth|credential|pat\b|pwd", re.IGNORECASE)
_SURELY_A_LOGIN = re.compile(r"pass(w|phrase|$)|secret|api_?key|credential|auth$", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"[$<>{}%*()\[\]]|\.\.\.|x{4}|example|your|dummy|changeme|placeholder|123456|^(pass(word|wd)?|pwd|secret|token)$",
    re.IGNORECASE,
)
# Hashes of keys for tests that upstream publishes, and that a fork therefore holds too.
_PUBLISHED = (
    "2947968b371eb5aa",  # sglang's store_daemon_config.yaml
    "5de261506c0ff857",  # transformers' testing_utils.py
)
_PRINTABLE_RUN = re.compile(rb"[\t\x20-\x7e]{20,}")


def _is_credential(name: str, value: str, is_settings: bool) -> bool:
    """`key` and `token` name many other things, so under those a value must look random too."""
    if name.lower() == "key" or _PLACEHOLDER.search(value) or not is_secret_by_name(name, value):
        return False
    if is_settings and re.search(r"passw(or)?d$", name, re.IGNORECASE):
        return True
    if re.fullmatch(r"[\d.]+|_?[A-Za-z0-9]{1,15}([_./-][A-Za-z0-9]{1,15})+", value) or not re.search(r"\d", value):
        return False  # a number, or a name that is made of words
    return bool(_SURELY_A_LOGIN.search(name) or re.search(r"[A-Za-z0-9+/]{16}", value))


def _findings(text: str, is_settings: bool) -> Iterator[tuple[re.Match[str], str]]:
    """Each match, and what it is."""
    for found in tokens_in(text):
        if found[0].startswith("-----"):
            if re.search(r"[\w+/]{40}", found[0]):  # code that reads keys has the first line alone
                yield found, "a private key"
        elif not found[0].startswith("Bearer") or re.search(r"(?=\w*\d)\w{16}", found[0]):
            yield found, "a token"
    for found in _URL_PASSWORD.finditer(text):
        if not _PLACEHOLDER.search(found[1]):
            yield found, "a password in a URL"
    for found in _ASSIGNMENT.finditer(text):
        name, quote, value = found.groups()
        if (quote or is_settings) and _ABOUT_LOGINS.search(name) and _is_credential(name, value, is_settings):
            yield found, f"a value for {name}"


def secret_in_file(path: str, data: bytes) -> str | None:
    """What looks like a secret and where, without the secret itself."""
    if _LOGIN_FILE.fullmatch(path):
        return "files of this name hold logins"
    text = decode_text(data)
    is_binary = "\0" in text
    if is_binary:
        text = b"\n".join(_PRINTABLE_RUN.findall(data)).decode()
    is_settings = not is_binary and PurePosixPath(path).suffix.lower() in _SETTINGS_FILES
    for found, what in _findings(text, is_settings):
        if sha256(found[found.lastindex or 0].encode())[:16] not in _PUBLISHED:
            line = text.count("\n", 0, found.start()) + 1
            return f"it holds {what}" if is_binary else f"line {line} has {what}"
    return None
