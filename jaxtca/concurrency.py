"""Concurrent maps that yield results in input order, with a bounded number of pending items."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from jaxtca.resources import get_core_count, limit_blas_threads

# Further threads of NumPy work would only contend for the global interpreter lock.
MAX_NUMPY_THREADS = 8
# Each I/O thread holds a chunk of a file, so memory would otherwise grow with the core count.
MAX_IO_THREADS = 4

_thread_state = threading.local()


class CancellableFuture(Protocol):
    """A future of `concurrent.futures` or of Dask."""

    def cancel(self) -> object: ...


def map_futures[Item, Pending: CancellableFuture, Result](
    submit_item: Callable[[Item], Pending],
    items: Iterable[Item],
    get_prefetch_count: Callable[[], int],
    get_result: Callable[[Pending], Result],
) -> Iterator[Result]:
    """Yield each item's result, with at most `get_prefetch_count()` later items submitted."""
    pending: deque[Pending] = deque()
    try:
        for item in items:
            pending.append(submit_item(item))
            if len(pending) > get_prefetch_count():
                yield get_result(pending.popleft())
        while pending:
            yield get_result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, computed on `thread_count` threads."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from map_futures(
            lambda item: pool.submit(function, item), items, lambda: thread_count, Future.result
        )


def get_io_thread_count() -> int:
    """Return how many threads parse or format chunks of a file."""
    return min(get_core_count(), MAX_IO_THREADS)


def map_on_io_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each item, for parsing or formatting that releases the GIL."""
    return map_threaded(function, items, get_io_thread_count())


def get_numpy_thread_count() -> int:
    """Return how many threads of NumPy work can run in parallel."""
    return min(get_core_count(), MAX_NUMPY_THREADS)


def map_on_cores[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply a NumPy function to the items in parallel. A nested call runs serially."""
    if len(items) < 2 or getattr(_thread_state, "is_worker", False):
        return list(map(function, items))

    def run_item(item: Item) -> Result:
        _thread_state.is_worker = True
        return function(item)

    with limit_blas_threads():
        return list(map_threaded(run_item, items, get_numpy_thread_count()))
