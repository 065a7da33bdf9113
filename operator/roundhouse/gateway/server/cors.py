"""Let pages of the listed origins call the gateway. Keys travel in headers, so no cookie is ever allowed."""

from collections.abc import Collection, Mapping

ANY_ORIGIN = "*"
_EXPOSED = "Retry-After, X-Request-Id, X-Roundhouse-Endpoint, X-Should-Retry"


def cors_headers(origins: Collection[str], method: str, request: Mapping[str, str]) -> dict[str, str]:
    origin = request.get("Origin", "")
    if not origin or not (origin in origins or ANY_ORIGIN in origins):
        return {"Vary": "Origin"}
    headers = {"Vary": "Origin", "Access-Control-Allow-Origin": origin if origin in origins else ANY_ORIGIN}
    if method != "OPTIONS":
        return headers | {"Access-Control-Expose-Headers": _EXPOSED}
    wanted = request.get("Access-Control-Request-Headers", "")  # clients add many of their own
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": wanted if wanted.isascii() and wanted.isprintable() else "",
        "Access-Control-Max-Age": "7200",
    }
