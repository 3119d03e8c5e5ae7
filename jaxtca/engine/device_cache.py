"""Cache a matrix on an accelerator between passes, so that it is uploaded once.

It is stored in pages of consecutive sites, with all its samples. A pass gathers its blocks from the
pages on the device, so the host neither selects nor transposes values.
"""

import threading
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtca.engine import devices
from jaxtca.engine.source import BlockSource, resolve_column_selection

# The remaining memory is for the blocks in flight.
_CACHE_MEMORY_PROPORTION = 1 / 3


class PagedDeviceMatrix:
    """One matrix on one device. A page is uploaded when it is first needed."""

    def __init__(self, source: BlockSource, precision: str, device: jax.Device) -> None:
        self.source = source
        self.precision = precision
        self.device = device
        row_bytes = source.shape[1] * np.dtype(precision).itemsize
        max_site_count = devices.floor_power_of_two(devices.MAX_INPUT_BYTES / row_bytes)
        self.page_site_count = min(max_site_count, source.shape[0])
        self.byte_count = (
            -(-source.shape[0] // self.page_site_count) * self.page_site_count * row_bytes
        )
        self._pages: dict[int, jax.Array] = {}
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def should_serve_rows(self, rows: np.ndarray) -> bool:
        """Return whether the pages not yet uploaded hold at most twice the sites of `rows`."""
        required_pages = np.flatnonzero(np.bincount(rows // self.page_site_count)).tolist()
        missing_page_count = sum(page not in self._pages for page in required_pages)
        return missing_page_count * self.page_site_count <= 2 * len(rows)

    def gather_block(self, rows: np.ndarray, columns: jax.Array) -> jax.Array:
        """Return these rows and columns as an array on the device."""
        page_indices = rows // self.page_site_count
        block = None
        for page_index in np.unique(page_indices).tolist():
            offsets = np.where(
                page_indices == page_index, rows - self._get_page_start(page_index), -1
            ).astype(np.int32)
            gathered = _gather_values(self._get_page(page_index), offsets, columns)
            block = gathered if block is None else _merge_gathered_rows(block, gathered, offsets)
        assert block is not None
        return block

    def _get_page_start(self, page_index: int) -> int:
        """Return the first site of a page. The last overlaps its predecessor, to keep one shape."""
        return min(page_index * self.page_site_count, self.source.shape[0] - self.page_site_count)

    def _get_page(self, page_index: int) -> jax.Array:
        with self._locks[page_index]:
            if page_index not in self._pages:
                rows = self._get_page_start(page_index) + np.arange(self.page_site_count)
                self._pages[page_index] = upload_array(
                    self.source.read(rows), self.precision, self.device
                )
            return self._pages[page_index]


class DeviceMatrixView(NamedTuple):
    """Selected columns of a matrix that is cached on a device."""

    pages: PagedDeviceMatrix
    columns: jax.Array

    def read(self, rows: np.ndarray) -> jax.Array:
        return self.pages.gather_block(rows, self.columns)


class DeviceCache:
    """The matrices on the device, which are freed with this object.

    It lives for one analysis, since the caller may modify its array before the next.
    """

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, str], PagedDeviceMatrix] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DeviceCache, ()

    def get_view(
        self, source: BlockSource, rows: np.ndarray, precision: str, device: jax.Device
    ) -> DeviceMatrixView | None:
        """Return the cached matrix for a pass over `rows`, or None if it should read the host's."""
        memory = devices.get_memory_limit(device)
        if memory is None:
            return None
        base, columns = resolve_column_selection(source)
        key = id(base), precision
        pages = self._matrices.get(key) or PagedDeviceMatrix(base, precision, device)
        other_bytes = sum(
            cached.byte_count for cached in self._matrices.values() if cached is not pages
        )
        if (
            other_bytes + pages.byte_count > _CACHE_MEMORY_PROPORTION * memory
            or not pages.should_serve_rows(rows)
        ):
            return None
        self._matrices[key] = pages
        return DeviceMatrixView(pages, jax.device_put(columns.astype(np.int32), device))

    def clear(self) -> None:
        self._matrices.clear()


def upload_array(values: np.ndarray, precision: str, device: jax.Device) -> jax.Array:
    """Upload in the array's own memory order, and transpose on the device if it is column-major."""
    is_column_major = abs(values.strides[0]) < abs(values.strides[1])
    with np.errstate(over="ignore"):
        contiguous = np.asarray(values.T if is_column_major else values, precision, order="C")
    uploaded = jax.device_put(contiguous, device)
    return uploaded.T if is_column_major else uploaded


@jax.jit
def _gather_values(page: jax.Array, offsets: jax.Array, columns: jax.Array) -> jax.Array:
    return page[offsets[:, None], columns[None]]


@jax.jit
def _merge_gathered_rows(block: jax.Array, gathered: jax.Array, offsets: jax.Array) -> jax.Array:
    return jnp.where(offsets[:, None] >= 0, gathered, block)
