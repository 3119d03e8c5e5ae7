"""A wall-clock sampling profiler for the main thread, which also counts time spent waiting."""

import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

SAMPLE_INTERVAL_SECONDS = 0.005


@contextmanager
def profile_main_thread(min_proportion=0.02):
    """Print the call tree of jaxtca's functions that take at least `min_proportion` of the time."""
    seconds_by_stack = Counter()
    stopped = threading.Event()
    thread_id = threading.get_ident()

    def sample_stacks():
        previous_time = time.perf_counter()
        while not stopped.wait(SAMPLE_INTERVAL_SECONDS):
            stack = []
            frame = sys._current_frames()[thread_id]
            while frame is not None:
                module = frame.f_globals.get("__name__", "")
                if module.startswith("jaxtca."):
                    stack.insert(0, f"{module.removeprefix('jaxtca.')}.{frame.f_code.co_name}")
                frame = frame.f_back
            now = time.perf_counter()
            for depth in range(len(stack) + 1):
                seconds_by_stack[tuple(stack[:depth])] += now - previous_time
            previous_time = now

    sampler = threading.Thread(target=sample_stacks)
    sampler.start()
    try:
        yield
    finally:
        stopped.set()
        sampler.join()
    for stack, seconds in sorted(seconds_by_stack.items()):
        if stack and seconds >= min_proportion * seconds_by_stack[()]:
            print(f"{seconds:7.2f} s {' ' * len(stack)}{stack[-1]}", flush=True)
