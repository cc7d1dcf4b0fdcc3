"""Keeps credentials and local paths out of a push, without changing how the model behaves.

Notes that scripts left in a config are dropped at any hint of a secret. Text that the model uses,
such as a vocabulary or a chat template, holds odd strings of every kind and is never changed: only
an unmistakable secret counts there, and it stops the push.
"""

import json
import re
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from gqa_convert.checkpoint.companions import has_tokenizer, matches
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.errors import RefusedError

REMOVED = "(removed)"

_CREDENTIAL = re.compile(
    r"""(?:hf|api_org|gh[pousr])_[A-Za-z0-9]{30,} | (?:hf_oauth_|hf_jwt_|github_pat_)[\w.-]{30,}
    | (?<![\w-])(?:sk|glpat|xox[abprs])-(?=[\w-]{0,64}\d)[\w-]{20,}
    | (?<![\w+/])A[KS]IA[A-Z0-9]{16}(?![\w+/=])
    | -----BEGIN[A-Z ]*PRIVATE[ ]KEY
    | ://[^\s/:@"]*:(?!pass(?:word)?@)[^\s/@"{}<>$]+@\w
    | (?i:token|api[_-]?key|access[_-]?key|secret|password|signature|[?&]sig|bearer)
      ["']?[ ]?[=: ][ ]?["']?(?=[\w%+/-]{0,64}\d)(?=[\w%+/-]{0,64}[A-Za-z])
      [\w-]{0,12}?[A-Za-z0-9%+/]{20,}""",
    re.VERBOSE | re.ASCII,
)
_HOME = re.compile(r"(?<![\w.])(?:/home/|/Users/|[A-Z]:\\+Users\\+)([\w.-]+)[/\\]")
_NOBODY = ("root", "user", "username", "name", "me", "you", "example")

_SECRET_NAME = r"(?:token|api[_-]?key|access[_-]?key|secret|passw(?:or)?d|authorization)"
_HINT = re.compile(
    rf"""(?<![\w/.<>*)\]}}-])/[\w.@+-]+/ | ^/\w.*/  # POSIX paths
    | (?<![\w/.])(?:~\w*|\.\.?|\$HOME)/\w
    | (?<![\w?])[a-z]:[\\/]+\w | (?<!\S)\\\\[\w.-]{{2,}}\\\w  # Windows paths
    | \b(?:file|s3a?|gs|az|abfss?|hdfs|ssh)://
    | ://[^\s/]+@ | [?&](?:key|sig|auth|[\w-]*signature)=
    | {_SECRET_NAME}(?:\s*=|["']\s*:|(?<!\stoken):)\s*\S
    | --[\w-]*(?:{_SECRET_NAME}|key)\s+\S | \bbearer\s+\S""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_KEY = re.compile(
    r"""token | .*name_or_path | .*cache_dir
    | .*(?:auth|access|api|bearer|refresh|session|hf|hub|huggingface|gitlab|wandb|slack)[_-]?token
    | .*(?:(?:api|access|secret|private|wandb)[_-]?key|secrets?|passw(?:or)?d|credentials?)
    | authorization""",
    re.VERBOSE | re.IGNORECASE,
)
_PATH_KEY = re.compile(r".*(?:file|path|dir|folder)", re.IGNORECASE)
# Top-level settings whose text the model, the tokenizer or `generate` uses.
_MODEL_TEXT = re.compile(r"auto_map|id2label|label2id|prefix|stop_strings|transformers_weights")
_TOKENIZER_TEXT = re.compile(
    r""".*(?:_tokens?|template|pattern|regex|prompt|message|schema|prefix|suffix) | stop.*
    | added_tokens_decoder | never_split | pat_str | vocab | merges | auto_map
    | normalizer | pre_tokenizer | post_processor | decoder | sp_model_kwargs""",
    re.VERBOSE,
)
_SETTINGS = ("*config.json", "special_tokens_map.json")
_BINARY = ("*.model", "tokenizer.model*", "*.pdf", "*.docx")


def scrubbed(name: str, content: Path | bytes, folder: Path) -> Path | bytes:
    """A file other than weights, as it may be published from `folder`."""
    if isinstance(content, Path) and matches(name, _SETTINGS):
        settings = read_object(content)
        used = _MODEL_TEXT if name == "config.json" else _TOKENIZER_TEXT
        if (clean := _without_secrets(settings, used)) != settings:
            content = json.dumps(clean, indent=2).encode()
    raw = content if isinstance(content, bytes) else content.read_bytes()
    text = raw.decode(errors="replace")
    if name.endswith(".json"):  # its escapes would hide where a secret begins
        text = re.sub(r"\\(.)", lambda found: " " if found[1].isalpha() else found[1], text)
    if _has_credential(text):
        found = "an access token or a password"
    elif _has_local_path(name, text, folder):
        found = "a local path"
    else:
        return content
    raise RefusedError(
        f"{name} holds {found} in text that a push never changes.",
        f"Take it out of {folder / name}, then push again.",
    )


def redacted(value: Any) -> Any:
    """A manifest or a part of one, of the same shape, with no secret in its strings."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: redacted(getattr(value, f.name)) for f in fields(value)})
    if isinstance(value, dict):
        return {
            redacted(key): REMOVED
            if isinstance(one, str) and _is_secret(key, one)
            else redacted(one)
            for key, one in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(map(redacted, value))
    return REMOVED if isinstance(value, str) and _hints_at_secret(value) else value


def _without_secrets(value: Any, used: re.Pattern[str] | None = None) -> Any:
    if isinstance(value, list):
        return [_without_secrets(one) for one in value]
    if not isinstance(value, dict):
        return value
    clean = {}
    for key, one in value.items():
        if used and used.fullmatch(key) and not _SECRET_KEY.fullmatch(key):
            clean[key] = one
        elif not _is_secret(key, one):
            clean[key] = _without_secrets(one)
    return clean


def _is_secret(key: object, value: Any) -> bool:
    key, text = str(key), _words(value)
    if _SECRET_KEY.fullmatch(key) and isinstance(value, str | list | dict):
        return True
    if _PATH_KEY.fullmatch(key) and re.search(r"[/\\]", text):
        return True
    return _hints_at_secret(key) or _hints_at_secret(text) or _has_credential(f"{key}={text}")


def _words(value: Any) -> str:
    """A list is read as one line, since a command's flag and its value are separate items."""
    if isinstance(value, list):
        return " ".join(filter(None, map(_words, value)))
    return value if isinstance(value, str) else ""


def _hints_at_secret(text: str) -> bool:
    return bool(_HINT.search(text)) or _has_credential(text)


def _has_credential(text: str) -> bool:
    if len(text) < 8:
        return False
    # The token in use may be a mirror's, of no known form.
    own = get_token() or ""
    return bool(_CREDENTIAL.search(text)) or (len(own) >= 8 and own in text)


def _has_local_path(name: str, text: str, folder: Path) -> bool:
    if matches(name, _BINARY):
        return False
    # A short path, such as /out or /tmp/out, is as likely to be a word of the vocabulary.
    own = [folder] * (len(folder.parts) > 3) + [Path.home()] * (Path.home().name not in _NOBODY)
    if any(f"{path}/" in text or f'{path}"' in text for path in own if len(path.parts) > 2):
        return True
    # A vocabulary learns other people's paths from public text, and cannot do without them.
    if has_tokenizer([name]) or name in ("merges.txt", "added_tokens.json"):
        return False
    return any(user.lower() not in _NOBODY for user in _HOME.findall(text))
