"""Serve a page's static files, and those that all pages share, under a strict CSP."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

SHARED_DIRECTORY = Path(__file__).parents[1] / "static"
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With no Trusted Types policy allowed, the browser rejects innerHTML and similar sinks.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}


def create_page_router(page_directory: Path) -> APIRouter:
    """Serve `page_directory` at / and /static, and `SHARED_DIRECTORY` at /static/shared."""
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def get_index_page() -> Response:
        return _create_file_response(page_directory, "index.html")

    @router.get("/static/{name}")
    def get_page_file(name: str) -> Response:
        return _create_file_response(page_directory, name)

    @router.get("/static/shared/{name}")
    def get_shared_file(name: str) -> Response:
        return _create_file_response(SHARED_DIRECTORY, name)

    return router


def _create_file_response(directory: Path, name: str) -> Response:
    # `name` is matched against the listing, never joined to `directory`, to prevent traversal.
    path = next((path for path in directory.iterdir() if path.name == name), None)
    if path is None or path.suffix not in MEDIA_TYPES:
        raise HTTPException(404, "The page has no such file.")
    return Response(path.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])
