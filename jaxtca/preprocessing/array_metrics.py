"""The quality metrics that are computed from one array alone."""

from typing import NamedTuple

import numpy as np

from jaxtca.datasets.annotation import VARIANT_PREFIXES
from jaxtca.preprocessing.correction import GREEN, RED, CorrectedArray
from jaxtca.preprocessing.manifest import ArrayManifest

# Illumina's controls "BISULFITE CONVERSION I": the addresses of the beads for converted and for
# unconverted DNA, and their channel. The last two are those of the 27K array.
CONVERSION_CONTROLS = (
    (22711390, 46651360, GREEN),
    (22795447, 24637490, GREEN),
    (56682500, 33665449, GREEN),
    (54705438, 57693375, RED),
    (49720470, 15700381, RED),
    (26725400, 33635504, RED),
    (4670278, 4670484, GREEN),
    (5270706, 5290048, GREEN),
)
# A quantile of this many probes has a standard error below 1%.
_MAX_AUTOSOMAL_PROBES = 20_000


class ArrayMetrics(NamedTuple):
    """The numeric columns of `qc.csv` that do not depend on other arrays. NaN if unavailable."""

    detection_rate: float
    intensity: float
    channel_agreement: float
    bisulfite_conversion: float
    x_intensity: float
    y_intensity: float


class MetricProbes:
    """The probes from which the metrics of one platform are computed.

    Args:
        manifest: The platform's probes.
        chromosomes: The result of its `load_chromosomes`.

    Attributes:
        snp_rows: The indices of the genotyping probes.
    """

    def __init__(self, manifest: ArrayManifest, chromosomes: np.ndarray) -> None:
        sites = manifest.sites
        is_methylation = ~np.asarray(sites.str.startswith(VARIANT_PREFIXES))
        is_x, is_y = (is_methylation & (chromosomes == name) for name in "XY")
        self.snp_rows = np.flatnonzero(sites.str.startswith("rs"))
        self._x_rows, self._y_rows = np.flatnonzero(is_x), np.flatnonzero(is_y)
        # Females lack Y, which is not a fault of their arrays.
        self._is_counted = is_methylation & ~is_y
        autosomal_rows = np.flatnonzero(self._is_counted & ~is_x)
        self._autosomal_rows = autosomal_rows[:: 1 + len(autosomal_rows) // _MAX_AUTOSOMAL_PROBES]
        controls = np.array(CONVERSION_CONTROLS)
        controls = controls[np.isin(controls[:, :2], manifest.control_addresses).all(axis=1)]
        self._conversion_columns = np.searchsorted(manifest.control_addresses, controls[:, :2])
        self._conversion_channels = controls[:, 2:]

    def compute_metrics(self, array: CorrectedArray, controls: np.ndarray) -> ArrayMetrics:
        """Compute the metrics from an array's results and its `ArrayRecord.controls`."""
        is_detected = np.isfinite(array.betas)
        signals = np.asarray(array.signals)
        autosomal = signals[self._autosomal_rows[is_detected[self._autosomal_rows]]]

        def compute_relative_signal(rows: np.ndarray, quantile: float) -> float:
            if not (len(rows) and len(autosomal)):
                return np.nan
            return float(np.quantile(signals[rows], quantile) / np.quantile(autosomal, quantile))

        return ArrayMetrics(
            detection_rate=float(np.mean(is_detected[self._is_counted])),
            intensity=float(array.intensity),
            channel_agreement=float(array.channel_agreement),
            bisulfite_conversion=self._compute_conversion(array, controls),
            x_intensity=compute_relative_signal(self._x_rows[is_detected[self._x_rows]], 0.5),
            # Up to five in eight Y probes also bind other chromosomes, so the median is too high.
            y_intensity=compute_relative_signal(self._y_rows, 0.25),
        )

    def _compute_conversion(self, array: CorrectedArray, controls: np.ndarray) -> float:
        """Return the median of C / (C + U) above the background, over the detected controls.

        The controls bind only human DNA, so the result is NaN unless half of them are detected.
        """
        channels = self._conversion_channels
        intensities = controls[channels, self._conversion_columns].astype(float)
        is_detected = (intensities > np.asarray(array.detection_limit)[channels]).any(axis=1)
        if not is_detected.any() or is_detected.mean() < 0.5:
            return np.nan
        signals = np.maximum(intensities - np.asarray(array.background)[channels], 0)[is_detected]
        return float(np.median(signals[:, 0] / signals.sum(axis=1)))
