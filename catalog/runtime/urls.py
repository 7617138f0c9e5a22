"""Distinguish URLs from paths, and redact URL credentials from displayed or stored text."""

import os
import re
from urllib.parse import unquote

PathOrUrl = str | os.PathLike


_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+"
_USERINFO_REGEX = re.compile(
    rf"(?<![a-zA-Z])(?!(?:abfs|wasb)s?://?[^/:@]*@)(?P<start>(?P<s3>s3a?://?)|{_SCHEME}://?)"
    r"(?P<user>(?:[^/@:\s]*:(?(s3)|(?!\d+/|[:/]))[^@\s]*|[^/@\s]*)(?:@[^/@\s]*)*)@"
)
"""Matches the credentials before a URL's host.

A password may contain "/" or "@". Except on S3, a colon may instead start a port. Azure URLs have a
container name in the user position.
"""
_QUERY_REGEX = re.compile(rf"((?:(https?)|{_SCHEME})://?[^?\s]*)\?((?(2)|[^\s=/]*=)[^\s'\"]*)")
_MIN_SECRET_LENGTH = 6


def normalise_location(location: PathOrUrl) -> str:
    """Return `location` with ~ expanded, restoring the slash that `Path("s3://bucket")` drops."""
    text = os.path.expanduser(location)  # noqa: PTH111, because Path would drop that slash
    if isinstance(location, str) or os.path.lexists(text):
        return text
    return re.sub(rf"^({_SCHEME}:)/(?!/)", r"\1//", text)


def is_url(text: str) -> bool:
    """Return whether `text` is a URL, including an fsspec chain such as simplecache::https://…."""
    return bool(re.match(rf"(\w+::)*{_SCHEME}://", text))


def redact_urls(text: str) -> str:
    """Return `text` with the user, password and query removed from every URL."""
    return _QUERY_REGEX.sub(r"\1", _USERINFO_REGEX.sub(r"\g<start>", text))


def parse_url_credentials(url: str) -> tuple[str, str]:
    """Return the decoded user name and password in `url`; each is "" if absent."""
    match = _USERINFO_REGEX.search(url)
    name, _, password = (match["user"] if match else "").partition(":")
    return unquote(name), unquote(password)


def redact_credentials(message: str, url: str) -> str:
    """Remove the credentials of `url` from a library's `message`, even if quoted outside a URL."""
    queries = (part for *_, query in _QUERY_REGEX.findall(url) for part in re.split("[&=]", query))
    secrets = {*parse_url_credentials(url), *queries}
    message = redact_urls(message)
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        message = message.replace(secret, "…") if len(secret) >= _MIN_SECRET_LENGTH else message
    return message
