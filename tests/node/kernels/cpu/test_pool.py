import time
from concurrent.futures import ThreadPoolExecutor

import torch

from node.kernels.cpu.library import Level
from tests.node.kernels.backends import native_kernels


def count_up(threads, rounds=300):
    """Each round adds one to every output, so a task that is lost or run twice shows."""
    kernels = native_kernels(Level.AVX2, torch.float32)
    matrix, x, out = kernels.pack(torch.ones(700, 16)), torch.full((13, 16), 1 / 16), torch.zeros(13, 700)
    for round_ in range(rounds):
        torch.set_num_threads(threads[round_ % len(threads)])
        kernels.linear(x, matrix, out, add=True)
        if round_ % 50 == 0:
            time.sleep(0.002)  # the workers fall asleep
    return out.unique().tolist()


def test_every_task_runs_once_while_the_thread_count_changes():
    assert count_up([2, 7, 1, 3]) == [300]


def test_callers_on_several_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count_up, [[2], [3], [2]])) == [[300]] * 3
