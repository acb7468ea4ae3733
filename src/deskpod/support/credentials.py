"""Masks passwords and tokens, since people attach reports and records to bug reports.

A secret is known by the name that it is given, as in `--api-key VALUE` or `HF_TOKEN=VALUE`, by its issuer's prefix, or
by its place in a URL.
"""

import itertools
import re
from collections.abc import Iterable, Sequence

MASK = "..."

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|api_?key|(^|_)(auth|pat|dsn)|^_*pass|_pwd"
    r"|(access|secret|private|account|auth|license|wandb|hf|openai|comet|neptune)_?key(_id)?)$"
)
_PERHAPS_SECRET_NAME = re.compile(r"(key|keys|tokens|pass)$")  # it is one if its value looks the part
_NO_SECRET_NAME = re.compile(
    r"(bos|eos|pad|unk|sep|cls|mask|start|stop|end|next|image|special|per|max|num)_token$|^_*no_"
)
_VALUE = r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?:(?:Bearer|Basic) +)?(?P<bare>[^\s"',;&{}\]]+))"""
_REST_OF_A_PASSWORD = re.compile(r"""[^\s"',;]{0,100}""")  # in free text, where an & need not end it
# Each only looks ahead for its value, which may hold a setting too, as in `--env=HF_TOKEN=VALUE`.
_SETTINGS = (
    re.compile(rf"""(?<![\w.-])(?P<name>[\w.-]+)["']? *[=:] *(?={_VALUE})"""),
    re.compile(rf"(?<!\S)-(?P<name>[\w.-]+) +(?!-)(?={_VALUE})"),
    re.compile(
        rf"""["']-(?P<name>[\w.-]+)["'], *(?!["']-)(?={_VALUE})"""
    ),  # in a list of arguments, as Python prints it
)
_BY_ITS_LOOK = (
    re.compile(r"\b(hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_|AIza)[\w-]{20,})"),
    re.compile(r"\b((?:AKIA|ASIA)[A-Z0-9]{16}|ya29\.[\w.-]{20,})"),
    re.compile(r"(?<![\w-])(eyJ[\w-]{10,}\.[\w.-]{10,})"),  # a JSON web token
    re.compile(r"\bBearer +(?=\S*\d)([\w.~+/=-]{12,})"),
    re.compile(r"""\blogin["', ]+(?=[\w-]*\d)([\w-]{32,})"""),
    re.compile(r"(?:/services(?=/T[A-Z\d]+/B)/|/webhooks?/|/bot(?=\d+:))([\w/:-]{20,})"),  # of chat services
    re.compile(r"//([^/\s]*|[^/\s:]{1,64}:(?!\d+\b)[^\s@]{1,64})@"),
    re.compile(r"(?i)[?&][\w-]*(?:token|key|signature|sig|credential|password)=([^&\s'\"]+)"),
)
_LIKE_A_TOKEN = re.compile(r"(?=\D*\d)(?=.*[A-Za-z])[\w+/=-]{12,}")
_LIKE_CODE = re.compile(r"[A-Za-z_]+|[A-Za-z_]\w*[.(\[].*|[$</~].*")  # or a word of a sentence, or a path
# Such a value would also be found in text that has nothing to do with it. A path only leads to a secret.
_TOO_COMMON = re.compile(r".{0,7}|[a-z_]{0,11}|[\d.]+|(/|\./|~).*", re.DOTALL)
_ACCOUNT = re.compile(r"(?<=//)[^/:@]{1,19}@")  # a name alone in a URL, which is also in the user's paths


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"[-.]", "_", name.lower())
    if _PERHAPS_SECRET_NAME.search(name) and _LIKE_A_TOKEN.fullmatch(value):
        return True
    return bool(_SECRET_NAME.search(name)) and not _NO_SECRET_NAME.search(name)


def _spans_by_look(text: str) -> list[tuple[int, int]]:
    return [match.span(1) for pattern in _BY_ITS_LOOK for match in pattern.finditer(text)]


def _is_surely_secret(name: str, value: str, is_quoted: bool) -> bool:
    """In free text a name is not enough: `token = next(tokens)` and `token: 'the'` are no secrets."""
    if _LIKE_A_TOKEN.fullmatch(value):
        return True
    return not name.lower().endswith("token") and (is_quoted or not _LIKE_CODE.fullmatch(value))


def _spans_by_name(text: str, is_free_text: bool = False) -> list[tuple[int, int]]:
    spans = []
    for match in (match for pattern in _SETTINGS for match in pattern.finditer(text)):
        group = next((group for group in ("double", "single", "bare") if match[group]), None)
        if group is None or not _is_secret(match["name"], match[group]):
            continue
        if not is_free_text or _is_surely_secret(match["name"], match[group], is_quoted=group != "bare"):
            start, end = match.span(group)
            is_open = is_free_text and group == "bare" and "passw" in match["name"].lower()
            spans.append((start, rest.end() if is_open and (rest := _REST_OF_A_PASSWORD.match(text, end)) else end))
    return spans


def _spans(before: str, word: str) -> list[tuple[int, int]]:
    """Where a word of a command has secrets. It may be a whole script, as after `sh -c`."""
    if re.fullmatch(r"-[\w.-]+|[\w.]+_\w+", before) and _is_secret(before, word) and not word.startswith("--"):
        return [(0, len(word))]
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"[+\w.-]+", name) and _is_secret(name, value) and before != "-c":
        return [(len(word) - len(value), len(word))]
    return _spans_by_look(word) + _spans_by_name(word)


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, position = [], 0
    for start, end in sorted(spans):
        if position <= start < end:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def without_credentials(text: str) -> str:
    """For any text, such as a log's line."""
    return _without(text, _spans_by_look(text) + _spans_by_name(text, is_free_text=True))


def masked_command(words: Sequence[str]) -> list[str]:
    return [_without(word, _spans(before, word)) for before, word in itertools.pairwise(["", *words])]


def secrets_in(words: Sequence[str]) -> list[str]:
    """A command's secrets, the longest first, for `masked` to find where the job repeats them."""
    found = set()
    for before, word in itertools.pairwise(["", *words]):
        for start, end in _spans(before, word):
            if not _ACCOUNT.match(word, start):
                found.add(word[start:end])
    return sorted((secret for secret in found if not _TOO_COMMON.fullmatch(secret)), key=len, reverse=True)


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
