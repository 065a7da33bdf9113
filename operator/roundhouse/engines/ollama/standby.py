"""Ollama's standby: the server stays, and unloading ends the process that holds the model."""

from roundhouse.api.names import Object
from roundhouse.engines.model_lists import parse_model_list
from roundhouse.engines.standby import ServedModel, Standby, StandbyError, Step

PLACEMENT_MODEL = "localhost/roundhouse/percent-on-device"
"""start.sh copies the model to this name. The copy's tag says how much of it was on devices at the start."""


def trial_request(model: ServedModel) -> Object:
    """Return the body of the smallest request that makes Ollama run the model on its task."""
    work = {"input": "Hi"} if model.task == "embed" else {"prompt": "Hi", "options": {"num_predict": 1}}
    return {"model": model.name, "stream": False} | work


def _suspend(model: ServedModel) -> list[Step]:
    """Return the steps that unload the model. Ollama responds to the first before it has freed the memory."""
    return [
        # This route unloads an embedding model too.
        Step("POST", "/api/generate", {"model": model.name, "keep_alive": 0}),
        Step("GET", "/api/ps", is_done=lambda status, body: not _listed_models(status, body)),
    ]


def _resume(model: ServedModel) -> list[Step]:
    """Return the steps that load the model, check where it went, and run it."""
    route = "/api/embed" if model.task == "embed" else "/api/generate"
    placement = _PlacementCheck()
    return [
        Step("GET", "/api/tags", is_done=placement.read_first),
        # A request without input returns once the model is loaded.
        Step("POST", route, {"model": model.name, "keep_alive": -1}),
        Step("GET", "/api/ps", is_done=placement.compare),
        Step("POST", route, trial_request(model)),
    ]


class _PlacementCheck:
    """Fails a resume that put less of the model on devices than the pod's start did.

    When a device is short of memory, Ollama moves layers to the CPU without an error.
    """

    _first_percent = 0

    def read_first(self, status: int, body: bytes) -> bool:
        """Remember what percentage of the model the pod's start put on devices, from /api/tags' response.

        The start script records that percentage as the tag of a copy of the model, named PLACEMENT_MODEL.
        """
        for entry in _listed_models(status, body):
            name, _, tag = str(entry.get("name")).rpartition(":")
            if name == PLACEMENT_MODEL and tag.isdecimal():
                self._first_percent = int(tag)
                return True
        raise StandbyError("Ollama has no record of where it first put the model")

    def compare(self, status: int, body: bytes) -> bool:
        """Compare the placement in the response of /api/ps with that at the pod's start."""
        match _listed_models(status, body):
            case [{"size": int(size), "size_vram": int(size_on_device)}] if size > 0:
                percent = 100 * size_on_device // size
            case _:
                raise StandbyError("Ollama does not list the model that it has loaded")
        if percent < self._first_percent:
            raise StandbyError(
                f"Ollama put {percent}% of the model on the device and the rest on the CPU, "
                f"against {self._first_percent}% at the pod's start"
            )
        return True


def _listed_models(status: int, body: bytes) -> list[Object]:
    """Return the entries in a response of /api/tags or /api/ps. Raises a StandbyError for any other."""
    return parse_model_list(status, body, "models")


STANDBY = Standby(
    suspend=_suspend,
    resume=_resume,
    routes=("POST /api/generate", "POST /api/embed", "GET /api/ps", "GET /api/tags"),
)
