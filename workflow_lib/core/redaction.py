"""Takes credentials out of what is recorded or shared."""

import os
import re
from typing import Any

HIDDEN = "[hidden]"
SHORTEST_SECRET = 8

_SECRET_NAME = (
    r"(?:password|passwd|secret|credentials?|(?:api|access|secret|private)[_-]?key"
    r"|(?:(?:hf|hub|auth|api|access|bearer|github|gitlab|session)[_-]?|(?<![\w-]))token)"
)
_PATTERNS = [
    (re.compile(r"(\w://)[^/\s]*@"), r"\1"),
    (re.compile(r"(\w://[^\s?\"']+)\?[^\s\"',}]*"), r"\1"),
    (re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|AKIA)[A-Za-z0-9_-]{16,}"), HIDDEN),
    (re.compile(r"(Bearer\s+)[\w.~+/=-]{8,}"), rf"\1{HIDDEN}"),
    (re.compile(rf"({_SECRET_NAME}[\"'\]]*\s*[:=]\s*)(?:\"[^\"\n]*\"|'[^'\n]*'|\S+)", re.IGNORECASE), rf"\1{HIDDEN}"),
]


def redact_text(text: str) -> str:
    """By their shape, by the name that they are given, and by being a secret variable's value."""
    for name, value in os.environ.items():
        if len(value) >= SHORTEST_SECRET and re.search(r"TOKEN$|PASSWORD|SECRET|_KEY$", name):
            text = text.replace(value, HIDDEN)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text


def redact_settings(value: Any, key: str = "") -> Any:
    """Prompts and templates stay as they are, since the settings must still rebuild the run."""
    if isinstance(value, dict):
        return {name: redact_settings(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [redact_settings(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    if re.search(f"{_SECRET_NAME}$", key, re.IGNORECASE):
        return HIDDEN
    return redact_text(value) if re.fullmatch(r"\w+://\S+|hf_[A-Za-z0-9]{30,}", value) else value
