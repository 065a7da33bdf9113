"""The origin for http:// and https://: one file, a tarball, or the parts of a split GGUF model."""

import re
from functools import partial
from urllib.parse import quote, urlsplit

from roundhouse.api.downloads import Want
from roundhouse.api.sources import Remote, source_basename
from roundhouse.fetch.errors import FetchError
from roundhouse.fetch.gguf import named_parts
from roundhouse.fetch.http import HttpClient, RefusalAdvice, start_and_size, version_of
from roundhouse.fetch.origin import Listing, Origin, SourceFile

_ADVICE = RefusalAdvice(
    missing="correct the address",
    denied="if the address is signed, it may have expired: sign a new one",
)
# The query parameters with which Amazon, Google and Azure sign a URL. They are left out of the origin's
# identity, because a new signature does not mean a new file.
_SIGNATURE_PARAMETER = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[etpvrs]|srt|spr|sip|sk(oid|tid|[tesv]))",
    re.I,
)


class WebOrigin(Origin):
    """A file at a URL."""

    def __init__(self, source: Remote, want: Want) -> None:
        self._url = urlsplit(source.url)
        self._name = source_basename(source) or "download"
        self._digest = source.sha256 and f"sha256:{source.sha256}"
        self._want = want
        self._http = HttpClient(_ADVICE)
        self.display_name = self._url._replace(query="").geturl()
        parameters = self._url.query.split("&")
        query = [each for each in parameters if not _SIGNATURE_PARAMETER.fullmatch(each.split("=")[0])]
        self._is_signed = query != parameters
        self.identity = f"{self.display_name} {self._digest or '&'.join(filter(None, query))}"
        self.is_pinned = bool(self._digest)

    def listing(self, timeout: float) -> Listing:
        """List the file at the URL. For the first part of a split GGUF model, list the other parts too."""
        first, *others = named_parts(self._name) if self._want == "gguf" else [self._name]
        files = [self._file(first, self._url.geturl(), self._digest, timeout)]
        for name in others:
            url = self._url._replace(path=f"{self._url.path.rpartition('/')[0]}/{quote(name)}").geturl()
            try:
                files.append(self._file(name, url, None, timeout))
            except FetchError as error:
                error.message = f"its part {name}: {error.message}"
                raise
        return Listing(files)

    def _file(self, name: str, url: str, digest: str | None, timeout: float) -> SourceFile:
        """Describe the file at `url`, whose size and version are learned by requesting its first byte.

        `digest` is the checksum that the download must match, or None if the user gave no checksum.
        """
        # HEAD cannot be used, because a URL is signed for one method. An empty file responds with 416.
        with self._http.get(url, {"Range": "bytes=0-0"}, timeout, allowed_status=416) as response:
            size = 0 if response.status_code == 416 else start_and_size(response)[1]
            opener = partial(self._http.open_file, url, name, size)
            return SourceFile(name, size, opener, version_of(response), digest, may_expire=self._is_signed)
