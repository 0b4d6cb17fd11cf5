import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from node.kernels.cpu.library import Level
from tests.node.kernels.backends import native_kernels
from tests.processes import until


def other_threads_sleep():
    others = {thread.id for thread in psutil.Process().threads()} - {threading.get_native_id()}
    return all(psutil.Process(other).status() != psutil.STATUS_RUNNING for other in others)


def count_up(threads, rounds=300, let_workers_sleep=False):
    """Each round adds one to every output, so a task that is lost or run twice shows."""
    kernels = native_kernels(Level.AVX2, torch.float32)
    matrix, x, out = kernels.pack(torch.ones(700, 16)), torch.full((13, 16), 1 / 16), torch.zeros(13, 700)
    for round_ in range(rounds):
        torch.set_num_threads(threads[round_ % len(threads)])
        kernels.linear(x, matrix, out, add=True)
        if let_workers_sleep and round_ % 50 == 0:
            until(other_threads_sleep, "the pool's workers stop spinning")
    return out.unique().tolist()


def test_every_task_runs_once_while_the_thread_count_changes_and_workers_fall_asleep():
    assert count_up([2, 7, 1, 3], let_workers_sleep=sys.platform == "linux") == [300]


def test_callers_on_several_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count_up, [[2], [3], [2]])) == [[300]] * 3
