"""`simulate_idats`: the files that a facility would deliver for a simulated cohort."""

import gzip
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.io.formats.idat import IdatChannel, encode_idat
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path, write_atomically
from jaxtca.io.write.tables import write_table
from jaxtca.messages import Parameter
from jaxtca.preprocessing.array_metrics import CONVERSION_CONTROLS
from jaxtca.preprocessing.correction import GREEN, RED
from jaxtca.preprocessing.manifest import ArrayManifest, resolve_named_manifest
from jaxtca.simulation import SimulatedCohort, simulate

_ARRAYS_PER_CHIP = 8
_FIRST_BARCODE = 209900000001
# Typical of real arrays, by channel: the mean background and its standard deviation, and the gain.
_BACKGROUND_MEANS = np.array([[200.0], [350.0]])
_BACKGROUND_STDS = np.array([[50.0], [80.0]])
_GAINS = np.array([[1.0], [1.3]])
_MEDIAN_SIGNAL = 6000
_CONVERSION_RATE = 0.98
# The samples with a planted fault.
_FAILED_INDEX, _SWAPPED_INDEX, _ORIGINAL_INDEX, _DUPLICATE_INDEX = range(4)
_SITE_TABLES = ("mu", "sigma", "effects", "age_effects", "delta")


class ArraySimulator:
    """Draws the intensities of arrays whose probes have the same affinities.

    Args:
        manifest: The platform's probes.
        seed: Determines the affinities, and the noise of successive arrays.
    """

    def __init__(self, manifest: ArrayManifest, seed: int) -> None:
        self._manifest = manifest
        self._rng = np.random.default_rng([seed, 2])
        names = manifest.load_chromosomes()
        self._is_x, self._is_y = names == "X", names == "Y"
        self._affinities = _MEDIAN_SIGNAL * self._rng.lognormal(0, 0.4, len(manifest.sites))
        all_addresses = np.concatenate([manifest.addresses, manifest.control_addresses])
        self._addresses, self._bead_order = np.unique(all_addresses, return_index=True)

    def draw_intensities(
        self,
        betas: np.ndarray,
        is_male: bool,
        dna_amount: float = 1.0,
        conversion_rate: float = _CONVERSION_RATE,
    ) -> np.ndarray:
        """Return channels × bead types. `conversion_rate` acts only on the control probes."""
        manifest = self._manifest
        copies = np.where(self._is_y, is_male / 2, np.where(self._is_x & is_male, 0.5, 1))
        totals = self._affinities * copies
        methylated, unmethylated = totals * betas, totals * (1 - betas)
        rows = manifest.type_one_rows
        is_in_band = np.stack([~manifest.is_red, manifest.is_red])
        first_beads = np.stack([methylated, unmethylated])
        first_beads[:, rows] = is_in_band * unmethylated[rows]
        controls = np.zeros((2, len(manifest.control_addresses)))
        for converted, unconverted, channel in CONVERSION_CONTROLS:
            for address, rate in ((converted, conversion_rate), (unconverted, 1 - conversion_rate)):
                controls[channel, manifest.control_addresses == address] = _MEDIAN_SIGNAL * rate
        signals = np.hstack([first_beads, is_in_band * methylated[rows], controls])
        gains = dna_amount * _GAINS * self._rng.lognormal(0, 0.1, (2, 1))
        noise = self._rng.standard_normal((2, len(self._addresses)), np.float32)
        values = gains * signals[:, self._bead_order] + _BACKGROUND_MEANS + _BACKGROUND_STDS * noise
        return np.clip(np.rint(values), 1, np.iinfo(np.uint16).max).astype(np.uint16)

    def write_pair(
        self, directory: Path, chip: str, position: str, intensities: np.ndarray, compress: bool
    ) -> None:
        """Write CHIP_POSITION_Grn.idat and CHIP_POSITION_Red.idat, or their gzipped forms."""
        directory.mkdir(parents=True, exist_ok=True)
        for channel, suffix in ((GREEN, "Grn"), (RED, "Red")):
            content = encode_idat(
                IdatChannel(self._addresses, intensities[channel], chip, position)
            )
            name = f"{chip}_{position}_{suffix}.idat{'.gz' if compress else ''}"
            (directory / name).write_bytes(gzip.compress(content, 6) if compress else content)


@track_input_files
def simulate_idats(
    output_directory: PathLike,
    platform: PathLike = "Mammal40",
    n_samples: int = 96,
    *,
    affected: float = 0.01,
    effect_size: float = 0.3,
    seed: int = 0,
) -> SimulatedCohort:
    """Write the IDAT files of a cohort from `simulate`, with a sample sheet and three faults.

    The first array has no DNA, the sheet has the wrong sex for the second, and the fourth is a
    duplicate of the third. The platform's manifest is downloaded on first use.

    Args:
        output_directory: A new directory. It receives a subdirectory for each chip, `samples.csv`
            and `fractions.csv`.
        platform: A name that `datasets.load_annotation` accepts, or a manifest file.
        n_samples: The number of arrays, at least 4.
        affected: As for `simulate`.
        effect_size: As for `simulate`.
        seed: The same seed gives the same files.

    Returns:
        The true betas, fractions and effects, and the sample sheet as it was written.

    Raises:
        InputError: If an argument is invalid, or `output_directory` exists.

    Example:
        >>> truth = jaxtca.simulate_idats("idats", "Mammal40", n_samples=16)  # doctest: +SKIP
    """
    if not isinstance(n_samples, Integral) or n_samples <= _DUPLICATE_INDEX:
        raise InputError(Parameter("n_samples"), f" must be at least 4, not {n_samples!r}.")
    path = validate_output_path(output_directory, overwrite=False)
    manifest = resolve_named_manifest(platform)
    sites = manifest.sites
    cohort = simulate(
        len(sites), n_samples, 3, affected=affected, effect_size=effect_size, seed=seed
    )
    indices = np.arange(n_samples)
    chips = [str(_FIRST_BARCODE + index // _ARRAYS_PER_CHIP) for index in indices]
    positions = [f"R{1 + index % _ARRAYS_PER_CHIP:02d}C01" for index in indices]
    ids = pd.Index(list(map("{}_{}".format, chips, positions)), name="sample")
    person_indices = np.where(indices == _DUPLICATE_INDEX, _ORIGINAL_INDEX, indices)

    betas = cohort.betas.to_numpy()[:, person_indices]
    is_snp = np.asarray(sites.str.startswith("rs"))
    genotypes = np.random.default_rng([seed, 3]).binomial(2, 0.5, (is_snp.sum(), n_samples))
    betas[is_snp] = 0.03 + 0.47 * genotypes[:, person_indices]
    fractions = cohort.fractions.iloc[person_indices].set_axis(ids)
    sheet = cohort.samples.iloc[person_indices].set_axis(ids)
    is_male = sheet["sex"].eq("M").to_numpy()
    sheet = sheet.assign(sex=np.where(is_male ^ (indices == _SWAPPED_INDEX), "M", "F"))
    sheet = sheet.assign(Sentrix_ID=chips, Sentrix_Position=positions)

    simulator = ArraySimulator(manifest, seed)
    with write_atomically(path, overwrite=False) as directory:
        for index, chip, position in zip(indices, chips, positions, strict=True):
            dna_amount = float(index != _FAILED_INDEX)
            intensities = simulator.draw_intensities(betas[:, index], is_male[index], dna_amount)
            simulator.write_pair(directory / chip, chip, position, intensities, compress=False)
        named_sheet = sheet.set_axis(cohort.samples.index.rename("Sample_Name"))
        write_table(named_sheet, directory / "samples.csv", overwrite=False)
        write_table(fractions, directory / "fractions.csv", overwrite=False)
    by_site = {name: getattr(cohort, name).set_axis(sites) for name in _SITE_TABLES}
    by_site["effects"] = by_site["effects"].mul(~is_snp, axis=0)
    true_betas = pd.DataFrame(betas, sites, ids, copy=False)
    return replace(cohort, betas=true_betas, fractions=fractions, samples=sheet, **by_site)
