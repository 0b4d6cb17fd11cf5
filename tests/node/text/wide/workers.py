"""Real processes that each load their part of a model, and run a rank's steps as its workers would."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

from node.cache.holders import Holders
from node.cache.layout import Cache
from node.cache.scratch import Scratch
from node.cache.tables import State
from node.kernels.batch import Batch
from node.text.graphs import with_graphs
from node.text.layers.part import WHOLE, Part
from node.text.models.model import load_model
from node.text.wide import HolderModel
from tests.processes import PATIENCE


def on_workers(count, function, *arguments):
    """What `function(worker, *arguments)` gives in each process of a group."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__, "transformers.modeling_layers"])
    with tempfile.TemporaryDirectory() as meeting, context.Pool(count) as pool:
        pending = [pool.apply_async(_join, (meeting, worker, count, function, arguments)) for worker in range(count)]
        while not all(each.ready() for each in pending):
            for each in pending:  # one that raises leaves the others waiting in a collective
                each.wait(0.05)
                if each.ready():
                    each.get()
        return [each.get(PATIENCE) for each in pending]


def _join(meeting, worker, count, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}/rendezvous", rank=worker, world_size=count)
    return function(worker, *arguments)


def start_worker(folder, settings, part=WHOLE, pages=256, device="cpu", adapt=lambda model: None):
    """The model as a worker calls it, and its cache, which is NaN wherever nothing is written."""
    adapt(model := load_model(folder, settings, device, part))
    cache = Cache(model.cache_layout, pages, device)
    cache.pages.fill_(255)
    widens = part.sharding.holders > 1
    return HolderModel(model).widened(cache, settings) if widens else with_graphs(model, cache, settings), cache


def join(sharding, worker, settings):
    return Part.joined(sharding, worker, pages_loras=bool(settings.lora))


class Texts:
    """Places texts as a scheduler might: text i on replica i, and its states on stripe i, both counted round."""

    def __init__(self, model, lengths):
        self._holders, self._pages, end = Holders.of(model.part.sharding), [], 0
        for length in lengths:
            self._pages.append(Scratch(model.cache_layout, length, end, self._holders))
            end = self._pages[-1].end

    def batch(self, rows, tokens_of=None):
        """Each row is a text's number, and the start and the end of its tokens. `tokens_of` makes texts equal."""
        made, states = [], []
        for text, start, end in rows:
            holder, pages = text % self._holders.replicas * self._holders.stripes, self._pages[text]
            tokens = [
                (37 * position + 11 * (tokens_of or {}).get(text, text)) % 230 + 3 for position in range(start, end)
            ]
            made.append((tokens, start, *([page + holder for page in table] for table in pages.tables)))
            holder += text % self._holders.stripes
            states.append([State(at, [page + holder for page in block]) for at, block in pages.states(start, end)])
        return Batch(made, states)
