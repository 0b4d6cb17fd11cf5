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

from adapter.payload import Payload, Process
from adapter.roles import Role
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

    from node.rank.lead import build_loops

    _freeze_gc()
    loops = build_loops(boot, engine, loaded)
    engine.send(Ready(loaded.summary + (f", {boot.settings.sharding}" if boot.group else "")))
    return loops


def _follow(boot: Boot, engine: Channel[ToRank]) -> tuple[Callable[[], None], Loops]:
    from node.rank.follower import Follower

    follower = Follower(boot)
    _freeze_gc()
    return follower.run_calls, {"handoff": partial(follower.serve, engine)}
