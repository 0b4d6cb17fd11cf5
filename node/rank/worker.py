"""A worker's process: it takes its cores, loads its model, warms up, and only then answers on its sockets."""

import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from msgspec import structs

from adapter.auth import Keys
from adapter.card import TextCard
from adapter.messages import Command
from adapter.payload import Payload, Process
from adapter.roles import Role
from adapter.server import Server
from node.logs import start_logging
from node.process.child import Channel
from node.process.fork_server import serve_forks
from node.process.messages import Boot, Failed, Preload, Progress, RankFailure, Ready, ToRank
from node.rank.preload import preload
from node.settings import StartupError, WorkerSpec
from node.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from node.rank.boot.loaded import Loaded

log = logging.getLogger("baton.rank")


Loops = dict[str, Callable[[], None]]  # by the names of their threads


def run(engine: Channel[ToRank], linger: float = 0.0) -> NoReturn:
    """Ends the process in any case. After a failure it first waits `linger` seconds, for the cause to get through."""
    boot = engine.receive()
    if isinstance(boot, Preload):
        _prepare_imports(threads=1)  # a fork would lose the threads of a pool
        preload(boot)
        engine = serve_forks(engine)
        boot = engine.receive()
    if not isinstance(boot, Boot):
        os._exit(1)
    worker = boot.group.worker if boot.group else 0
    start_logging(boot.settings.logs, f"rank {boot.rank_id}" + (f" worker {worker}" if worker else ""))

    def exit_after(loop: Callable[[], None]) -> NoReturn:
        """The process ends with any of its threads, and doesn't wait for a step that is under way."""
        try:
            loop()
        except StartupError as error:
            engine.send(Failed(str(error)))
        except BaseException as error:
            log.exception("the rank can't go on")
            engine.send(Failed(str(error) if isinstance(error, RankFailure) else f"{type(error).__name__}: {error}"))
        else:
            os._exit(0)
        time.sleep(linger)
        os._exit(1)

    def work() -> None:
        _apply_spec(boot.spec)
        steps, others = _follow(boot, engine) if worker else _lead(boot, engine)
        for name, loop in others.items():
            threading.Thread(target=exit_after, args=[loop], name=name, daemon=True).start()
        steps()

    exit_after(work)


def _prepare_imports(threads: int) -> None:
    """torch and its libraries read these as they are imported."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # The default spins for milliseconds after each operation, on cores that the router and other ranks need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    gc.disable()  # importing torch makes a million objects, none of them garbage


def _apply_spec(spec: WorkerSpec) -> None:
    """This comes before torch starts its threads, since they take their number and cores from here."""
    if spec.cores and sys.platform == "linux":
        os.sched_setaffinity(0, spec.cores)
    sys.setswitchinterval(0.001)  # how long the control loop may wait for the GIL
    _prepare_imports(spec.threads)
    import torch

    torch.set_num_threads(spec.threads)  # a forked worker imported it with one
    if spec.device != "cpu":
        torch.cuda.set_device(spec.device)


def _load(boot: Boot, progress: Callable[[str], None]) -> "Loaded":
    progress("loading weights")
    checkpoint = Checkpoint(Path(boot.folder))
    identity = Payload(
        splitwise_role=boot.spec.role,
        block_size=0,
        max_input_token_num=0,
        rank_id=boot.rank_id,
        boot_id=boot.boot_id,
        host=boot.settings.advertise_host or socket.gethostname(),
        pid=os.getpid(),
        model=boot.model_name,
        fingerprint="",
        version=boot.settings.model_version,
        layout="",
        card_id="",
        handoff_host=boot.settings.advertise_host,
        handoff_port=boot.handoff_port,
        handoff_encrypted=boot.settings.encrypts_handoffs,
        sibling_ports=boot.sibling_ports,
        max_loras=lora.slots if (lora := boot.settings.model.lora) else 0,
    )
    if checkpoint.is_diffusion:
        from node.rank.boot.diffusion import load
    elif checkpoint.is_encoder:
        from node.rank.boot.encoder import load
    elif boot.spec.role is Role.ENCODE:
        from node.rank.boot.vision import load
    else:
        from node.rank.boot.text import load
    loaded = load(boot, identity, progress)
    # After loading, which has the better message for a broken file.
    fingerprint = boot.settings.model.fingerprint(checkpoint.fingerprint())
    identity = structs.replace(loaded.scheduler.identity, fingerprint=fingerprint)
    for joined in loaded.followers:
        if joined.fingerprint != identity.fingerprint:
            raise StartupError(f"Worker {joined.worker}, on {joined.process.host}, has other weights than worker 0.")
    if loaded.followers:
        lead = Process(identity.host, identity.pid, boot.spec.device)
        identity = structs.replace(identity, workers=[lead, *(joined.process for joined in loaded.followers)])
    loaded.scheduler.identity = identity
    return loaded


def _freeze_gc() -> None:
    gc.collect(1)
    gc.freeze()  # or each full collection would hold up the control loop while it walks torch's objects
    gc.enable()


def _lead(boot: Boot, engine: Channel[ToRank]) -> tuple[Callable[[], None], Loops]:
    loaded = _load(boot, lambda doing: engine.send(Progress(doing)))
    _freeze_gc()

    from adapter.handoff import Ask, TransferRequest
    from node.rank.boot.tiers import open_disk, open_tiers
    from node.rank.control_loop import ControlLoop
    from node.rank.core import RankCore
    from node.rank.handoff_loop import HandoffLoop
    from node.rank.locked_core import LockedCore
    from node.rank.lora_catalog import LoraCatalog
    from node.rank.lora_loader import LoraLoader
    from node.rank.step_loop import StepLoop
    from node.rank.tier_loops import TierLoops
    from node.rank.watchdog import Watchdog

    settings, group = boot.settings, boot.group
    keys = Keys(settings.secret) if settings.secret else None
    handoff_keys = keys if settings.handoff_encryption else None
    library, of_pipeline = loaded.loras, not isinstance(loaded.card, TextCard)
    catalog = (
        LoraCatalog(library.from_flags, takes_loads=library.settings.takes_loads, of_pipeline=of_pipeline)
        if library
        else None
    )
    tiers, host_memory = (settings.tiers and open_tiers(boot, loaded, settings.tiers)) or (None, None)
    locked = LockedCore(RankCore(loaded.scheduler, catalog, tiers), loaded.prepare)
    loras = LoraLoader(locked, library) if library else None
    handoff = Server[Ask | TransferRequest](boot.handoff_fd, handoff_keys, Ask | TransferRequest)
    followers = [(joined.address, joined.shard) for joined in loaded.followers if joined.shard]
    handoff_loop = HandoffLoop(locked, handoff, loaded.store, keys, settings, followers, group.key if group else None)
    server = Server[Command](boot.control_fd, keys, Command)
    watchdog = Watchdog(settings, computes_on_this_thread=boot.spec.device == "cpu" and not group)
    probed = settings.transport if loaded.store else "tcp"  # an image rank's tensors go in its messages
    control = ControlLoop(
        locked, server, engine, loaded.card, watchdog, handoff_keys, handoff_loop.measure, probed, loras, loaded.expand
    )
    loops: Loops = {"control": control.run, "handoff": handoff_loop.run}
    if settings.tiers and tiers and host_memory:
        disk = open_disk(boot, tiers, host_memory, settings.tiers)
        loops |= TierLoops(locked, tiers, host_memory, handoff_loop, disk).loops
    engine.send(Ready(loaded.summary + (f", {settings.sharding}" if group else "")))
    return StepLoop(locked, loaded.runner).run, loops


def _follow(boot: Boot, engine: Channel[ToRank]) -> tuple[Callable[[], None], Loops]:
    from node.rank.follower import Follower

    follower = Follower(boot)
    _freeze_gc()
    return follower.run_calls, {"handoff": partial(follower.serve, engine)}
