"""The constants with which a gateway finds a silent engine in seconds."""

QUICK_SILENCE = {
    "roundhouse.gateway.balancing.silence.SWEEP_SECONDS": 0.05,
    "roundhouse.gateway.balancing.silence.CHECK_AFTER_SECONDS": 0.15,
    "roundhouse.gateway.balancing.silence.SILENT_AFTER_SECONDS": 2,
    "roundhouse.gateway.balancing.silence.CUT_AFTER_SECONDS": 2.5,
    "roundhouse.gateway.balancing.backend_health.ABANDONED_AFTER_SECONDS": 0.1,
}
