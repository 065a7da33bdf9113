"""Settings that the gateway or the pod carries out, whatever the engine."""

from roundhouse.api.limits import Limits
from roundhouse.settings.values import Settings, Verdict, unsupported
from roundhouse.workloads.pod.prestop import grace_result

_ON_TGI_ROUTES = ("max_best_of", "max_stop_sequences", "max_top_n_tokens", "disable_grammar_support")
_ONLY_REPORTED = {
    "max_input_tokens": "shown in /info but not enforced: MAX_TOTAL_TOKENS limits prompt and answer together",
    "max_client_batch_size": "shown in /info but not enforced: the engine's own limit holds",
}


def limits_of(settings: Settings, model: str, of_engine: dict[str, Verdict]) -> Limits:
    is_applied = of_engine.get("max_model_len", Verdict("overridden")).outcome == "translated"
    keys = ("max_concurrent_requests", *_ON_TGI_ROUTES, *_ONLY_REPORTED)
    return Limits(
        model_id=model,
        max_total_tokens=settings.max_model_len if is_applied else None,
        **{key: getattr(settings, key) for key in keys},
    )


def finishes_requests(of_engine: dict[str, Verdict]) -> bool:
    """Whether the engine, as it is started, goes on with its requests after SIGTERM."""
    return "stop_seconds" in of_engine and of_engine["stop_seconds"].outcome == "translated"


def verdicts_beside(of_engine: dict[str, Verdict], settings: Settings) -> dict[str, Verdict]:
    """These replace the engine's, keeping what it did towards the same end."""

    def translated(key: str, result: str, note: str) -> Verdict:
        own = of_engine.get(key, Verdict("translated")).result
        return Verdict("translated", f"{own} {result}".strip(), note)

    admission = "each gateway sends a pod that many requests at once, and answers more with 429"
    verdicts = {key: translated(key, "", "the gateway applies it on TGI's routes") for key in _ON_TGI_ROUTES}
    verdicts["max_concurrent_requests"] = translated("max_concurrent_requests", "", admission)
    verdicts["stop_seconds"] = translated(
        "stop_seconds",
        grace_result(settings.stop_seconds or 0),
        "" if finishes_requests(of_engine) else "only requests through the gateway are waited for",
    )
    return verdicts | {key: unsupported(note) for key, note in _ONLY_REPORTED.items()}
