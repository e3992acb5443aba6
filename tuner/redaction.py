"""Removes passwords and tokens from messages, logs and tracked runs."""

import os
import re
from urllib.parse import unquote

SECRET_NAME_PATTERN = "password|passwd|secret|token|credential|(?:api|access|private)_?key"
# Group 1 is the password of `scheme://user:password@host`, or the value of `?token=value`.
URI_SECRET_PATTERN = re.compile(
    rf"(?:://[^\s/:@]*:|[?&]\w*(?:{SECRET_NAME_PATTERN})\w*=)"
    r"((?<=:)[^\s?]+(?=@)|(?<==)[^\s&]+)",
    re.IGNORECASE,
)
# A shorter value is more likely a setting, such as TOKENIZERS_PARALLELISM=false.
MIN_SECRET_LENGTH = 6
PLACEHOLDER = "***"


def redact_secrets(text: str) -> str:
    """Replace the passwords in `text`'s URIs, and every secret of this process's environment."""
    for secret in sorted(_find_environment_secrets(), key=len, reverse=True):
        text = text.replace(secret, PLACEHOLDER)
    return URI_SECRET_PATTERN.sub(lambda match: match[0].removesuffix(match[1]) + PLACEHOLDER, text)


def format_one_line(error: object, max_length: int = 400) -> str:
    """Redacts before it truncates, or half a secret would remain."""
    words = redact_secrets(str(error)).split()
    return " ".join(words)[:max_length]


def _find_environment_secrets() -> set[str]:
    secrets = set()
    for name, value in os.environ.items():
        if _is_secret_variable(name):
            secrets.add(value)
        else:
            secrets.update(URI_SECRET_PATTERN.findall(value))
    secrets |= {unquote(secret) for secret in secrets}
    return {secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH}


def _is_secret_variable(name: str) -> bool:
    if name.endswith(("_PATH", "_FILE")):
        return False
    return re.search(SECRET_NAME_PATTERN, name, re.IGNORECASE) is not None
