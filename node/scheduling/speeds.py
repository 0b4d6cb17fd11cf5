"""The measured speeds of a rank's stages, by which routers place requests."""

from adapter.roles import Stage

SMOOTHING = 0.2  # the weight of the latest step


def update_speed(speeds: dict[Stage, float], stage: Stage, measured: float) -> None:
    """A moving average of times, not of speeds, so that one very short step can't inflate it."""
    known = speeds.get(stage, measured)
    speeds[stage] = 1 / ((1 - SMOOTHING) / known + SMOOTHING / measured)
