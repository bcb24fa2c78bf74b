"""Tells the user, once for a whole model, what quantising has cost."""

from mxfp4_moe_plugin.checkpoint.requantize import ErrorMeter


def total_and_worst(meters: dict[str, ErrorMeter]) -> tuple[ErrorMeter, str]:
    """The error of all these layers together, and the name of the one with the largest."""
    total = ErrorMeter()
    for meter in meters.values():
        total.add(meter)
    return total, max(meters, key=lambda layer: meters[layer].relative)


class LossReport:
    """Gathers the error of each layer that is quantised as it loads."""

    def __init__(self) -> None:
        self._expected: set[str] = set()
        self._meters: dict[str, ErrorMeter] = {}

    def expect(self, layer: str) -> None:
        self._expected.add(layer)

    def record(self, layer: str, meter: ErrorMeter) -> str | None:
        """Returns the line for the log once every layer has loaded, and after each reload."""
        self._meters[layer] = meter
        if self._meters.keys() != self._expected:
            return None
        meters, self._meters = self._meters, {}
        total, worst = total_and_worst(meters)
        return (
            f"quantised the routed experts of {len(meters)} layers to MXFP4. This is lossy: the "
            f"relative error of this rank's weights is {total.relative:.1%}, and at most "
            f"{meters[worst].relative:.1%} ({worst}). Shared experts and prediction layers are "
            "unchanged"
        )
