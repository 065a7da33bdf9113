"""The origin for oci://: an artifact whose layers are files, or a container image that holds a model."""

import base64
import hashlib
import os
import platform
import re
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import httpx
from pydantic import BaseModel, Field, ValidationError

from roundhouse.api.sources import Remote
from roundhouse.api.status import Reason
from roundhouse.fetch.errors import FetchError, wrong_format
from roundhouse.fetch.http import HttpClient, RefusalAdvice
from roundhouse.fetch.origin import Listing, Origin, Packing, SourceFile

_DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_REFERENCE = re.compile(
    rf"oci://(?P<host>[^/]+)/(?P<name>[a-z0-9][\w.-]*(?:/[a-z0-9][\w.-]*)*)"
    rf"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>{_DIGEST}))?",
    re.ASCII,
)
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MAX_MANIFEST_BYTES = 4 * 2**20
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_ADVICE = RefusalAdvice(
    missing="correct the name or the tag",
    denied="check the name; if it is private, credentials.secretName must name a Secret with "
    "OCI_USERNAME and OCI_PASSWORD that may pull it",
)


@dataclass(frozen=True)
class Reference:
    """The parts of an oci:// address."""

    host: str
    name: str
    version: str
    """A tag or a digest."""


def parse_reference(url: str) -> Reference:
    """Parse an oci:// address, with Docker's defaults for Docker Hub and for the tag."""
    if not (found := _REFERENCE.fullmatch(url)):
        message = "it must be oci://registry/name[:tag][@sha256:DIGEST], with the name in lower case"
        raise FetchError(Reason.MODEL_NOT_FOUND, message)
    host, name = found["host"], found["name"]
    if host in ("docker.io", "index.docker.io"):
        host = "registry-1.docker.io"
        name = name if "/" in name else f"library/{name}"
    return Reference(host, name, found["digest"] or found["tag"] or "latest")


class Descriptor(BaseModel):
    """A manifest's pointer to a layer or to another manifest."""

    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=f"^({_DIGEST})$")
    size: int = Field(ge=0)
    annotations: dict[str, str] = {}
    platform: dict[str, object] = {}


class Manifest(BaseModel):
    """An image manifest, which has `layers`, or an index, which has a manifest for each platform."""

    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


class OciRegistry(Origin):
    """An artifact or image in an OCI registry."""

    def __init__(self, source: Remote) -> None:
        self._reference = parse_reference(source.url)
        is_plain_http = os.environ.get("OCI_PLAIN_HTTP", "").lower() in ("true", "1", "yes")
        self._base_url = (
            f"{'http' if is_plain_http else 'https'}://{self._reference.host}/v2/{self._reference.name}"
        )
        self._http = HttpClient(_ADVICE, auth=_RegistryAuth())
        self.display_name = self.identity = source.url
        self.is_pinned = ":" in self._reference.version  # a digest has a colon, and a tag has none

    def listing(self, timeout: float) -> Listing:
        """List the layers as files, in order. If two layers have the same file name, the later wins."""
        manifest = self._get_manifest(self._reference.version, timeout)
        if manifest.manifests:
            manifest = self._get_manifest(min(manifest.manifests, key=_platform_preference).digest, timeout)
        layers = manifest.layers
        gguf_names = _gguf_layer_names(layers)
        candidates = (
            self._layer_as_file(layer, index, gguf_names[index]) for index, layer in enumerate(layers)
        )
        files = [file for file in candidates if file]
        return Listing(list({file.name: file for file in files}.values()))

    def _get_manifest(self, version: str, timeout: float) -> Manifest:
        """Download the manifest for `version`, a tag or a digest. A digest is checked against the content."""
        content = b""
        accept = {"Accept": ", ".join(_MANIFEST_TYPES)}
        with self._http.get(f"{self._base_url}/manifests/{version}", accept, timeout) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MAX_MANIFEST_BYTES:
                    raise wrong_format("its manifest is larger than 4 MiB; check the registry's address")
        algorithm, _, expected = version.rpartition(":")
        if algorithm and hashlib.new(algorithm, content).hexdigest() != expected:
            raise FetchError(
                Reason.CHECKSUM_MISMATCH, "the manifest does not match its digest; push it again"
            )
        try:
            return Manifest.model_validate_json(content)
        except ValidationError:
            raise wrong_format("the answer is not an OCI manifest; check the registry's address") from None

    def _layer_as_file(self, layer: Descriptor, index: int, gguf_name: str | None) -> SourceFile | None:
        """Return the layer at `index` as a file to download, or None if it is neither named nor a tarball.

        `gguf_name` is the name to use if the layer is a GGUF file without a name of its own.
        """
        annotations = layer.annotations
        is_tarball = bool(re.search(r"[.+]tar\b", layer.media_type))
        if is_tarball and "zstd" in layer.media_type:
            raise wrong_format("its layers are compressed with zstd; push it with gzip or no compression")
        name = annotations.get("org.cncf.model.filepath") or annotations.get("org.opencontainers.image.title")
        if not name and not is_tarball:
            name = gguf_name

        # ORAS gives a tarball's media type to plain files too, and marks the folders that it really packed.
        is_oras_folder = annotations.get("io.deis.oras.content.unpack") == "true"
        is_model_pack = "org.cncf.model.filepath" in annotations and "cncf.model" in layer.media_type
        if is_oras_folder or (is_tarball and is_model_pack):
            return self._blob_file(layer, f"layer {index + 1}", packing="archive")
        if name:
            return self._blob_file(layer, name, packing=None)
        if is_tarball:
            return self._blob_file(layer, f"layer {index + 1}", packing="layer")
        return None

    def _blob_file(self, layer: Descriptor, name: str, packing: Packing | None) -> SourceFile:
        """Return a layer as a file to download under `name`.

        `packing` says how to unpack the file: as an "archive", as an image "layer", or, with None, as a plain
        file that the registry does not declare to be packed.
        """
        opener = partial(self._http.open_file, f"{self._base_url}/blobs/{layer.digest}", name, layer.size)
        return SourceFile(name, layer.size, opener, digest=layer.digest, packing=packing)


def _gguf_layer_names(layers: list[Descriptor]) -> list[str | None]:
    """Make up a file name for each layer whose media type says GGUF. The other layers get None.

    Several layers of one such type are the parts of a split model.
    """
    counts = Counter(layer.media_type for layer in layers)
    numbers: Counter[str] = Counter()
    names: list[str | None] = []
    for layer in layers:
        kind = layer.media_type
        numbers[kind] += 1
        if not re.search(r"gguf|ollama\.image\.model", kind):
            names.append(None)
        elif counts[kind] == 1:
            names.append("model.gguf")
        else:
            names.append(f"model-{numbers[kind]:05}-of-{counts[kind]:05}.gguf")
    return names


def _platform_preference(image: Descriptor) -> tuple[bool, bool]:
    """Return a sort key that puts the best image of a multi-platform index first.

    Images for this machine's architecture come first, and then other images, since weights suit any machine.
    Attestations, whose architecture is "unknown", come last, because they hold no model.
    """
    architecture = image.platform.get("architecture")
    return architecture == "unknown", architecture != _ARCHITECTURES.get(platform.machine())


class _RegistryAuth(httpx.Auth):
    """Responds to a registry's 401 with the password, or with a token from the service that the 401 names."""

    def __init__(self) -> None:
        user, password = os.environ.get("OCI_USERNAME", ""), os.environ.get("OCI_PASSWORD", "")
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        self._basic_header = {"Authorization": f"Basic {basic}"} if user or password else {}
        # The header that answered the last challenge. It is sent until the registry refuses it.
        self._auth_header: dict[str, str] = {}

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        """Send the request. If the registry responds with 401, log in and send the request once more."""
        request.headers.update(self._auth_header)
        response = yield request
        # Another host, to which blobs are redirected, must not be sent the password.
        if response.status_code != 401 or response.url.netloc != request.url.netloc:
            return
        scheme, _, rest = response.headers.get("WWW-Authenticate", "").partition(" ")
        fields = dict(re.findall(r'(\w+)="([^"]*)"', rest))
        if scheme.lower() == "bearer" and "realm" in fields:
            realm = httpx.URL(fields["realm"])
            query = {name: fields[name] for name in ("service", "scope") if name in fields}
            # The password goes over plain HTTP only if the user chose that for the registry itself.
            may_send_password = realm.scheme == "https" or request.url.scheme == "http"
            token_response = yield httpx.Request(
                "GET",
                realm.copy_merge_params(query),
                headers=self._basic_header if may_send_password else {},
                extensions=request.extensions,
            )
            if not token_response.is_success:
                return
            try:
                granted = _TokenResponse.model_validate_json(token_response.read())
            except ValidationError:
                raise FetchError(
                    Reason.ACCESS_DENIED, f"the registry gave no token; {_ADVICE.denied}"
                ) from None
            self._auth_header = {"Authorization": f"Bearer {granted.token or granted.access_token}"}
        elif self._basic_header:
            self._auth_header = self._basic_header
        else:
            return
        request.headers.update(self._auth_header)
        yield request


class _TokenResponse(BaseModel):
    """A token service's response. Services use either of the two names."""

    token: str = ""
    access_token: str = ""
