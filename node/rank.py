"""A rank's process: it takes its seat, loads its model, warms up, and only then answers on its sockets."""

import gc
import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from msgspec import structs

from adapter.auth import Keys
from adapter.messages import Command
from adapter.payload import Payload
from adapter.server import Server
from node.checkpoint import Checkpoint
from node.child import Channel, join_parent
from node.logs import start_logging
from node.settings import Seat, StartupError
from node.signals import Boot, Failed, Progress, Ready, ToRank

if TYPE_CHECKING:
    from node.loaded import Loaded

log = logging.getLogger("baton.rank")


def main() -> NoReturn:
    engine: Channel[ToRank] = join_parent(ToRank)
    boot = engine.receive()
    if not isinstance(boot, Boot):
        sys.exit(1)
    start_logging(boot.settings.logs, f"rank {boot.rank_id}")
    try:
        _take_seat(boot.seat)
        loaded = _load(boot, lambda doing: engine.send(Progress(doing)))
    except StartupError as error:
        engine.send(Failed(str(error)))
        sys.exit(1)
    except Exception as error:
        engine.send(Failed(f"{type(error).__name__}: {error}"))
        raise
    _serve(boot, loaded, engine)


def _take_seat(seat: Seat) -> None:
    """This comes before torch is imported, since its threads take their number and cores from here."""
    if seat.cores and sys.platform == "linux":
        os.sched_setaffinity(0, seat.cores)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(seat.threads)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # The default spins for milliseconds after each operation, on cores that the router and other ranks need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    sys.setswitchinterval(0.001)  # how long the adapter may wait for the GIL
    gc.disable()  # importing torch makes a million objects, none of them garbage
    import torch

    if seat.device != "cpu":
        torch.cuda.set_device(seat.device)


def _load(boot: Boot, progress: Callable[[str], None]) -> "Loaded":
    progress("loading weights")
    checkpoint = Checkpoint(Path(boot.folder))
    identity = Payload(
        splitwise_role=boot.seat.role,
        block_size=0,
        max_input_token_num=0,
        rank_id=boot.rank_id,
        boot_id=secrets.token_hex(6),
        host=boot.settings.advertise_host or socket.gethostname(),
        pid=os.getpid(),
        model=boot.model_name,
        fingerprint="",
        layout="",
        card_id="",
        handoff_host=boot.settings.advertise_host,
        handoff_port=boot.handoff_port,
        handoff_encrypted=bool(boot.settings.secret) and boot.settings.handoff_encryption,
        sibling_ports=boot.sibling_ports,
    )
    if checkpoint.draws:
        from node.image.boot import load
    else:
        from node.text.boot import load
    loaded = load(boot, identity, progress)
    # After loading, which has the better message for a broken file.
    loaded.scheduler.identity = structs.replace(loaded.scheduler.identity, fingerprint=checkpoint.fingerprint())
    gc.collect(1)
    gc.freeze()  # or each full collection would hold up the adapter while it walks torch's objects
    gc.enable()
    return loaded


def _serve(boot: Boot, loaded: "Loaded", engine: Channel[ToRank]) -> NoReturn:
    from node.control import Control
    from node.core import RankCore
    from node.handoff.courier import Courier
    from node.handoff.messages import Ask, Hello
    from node.hub import Hub
    from node.steps import run_steps
    from node.watchdog import Watchdog

    settings = boot.settings
    keys = Keys(settings.secret) if settings.secret else None
    handoff_keys = keys if settings.handoff_encryption else None
    hub = Hub(RankCore(loaded.scheduler), loaded.prepare)
    handoff = Server[Ask | Hello](boot.handoff_fd, handoff_keys, Ask | Hello)
    courier = Courier(hub, handoff, loaded.pages, keys, settings.transport)
    server = Server[Command](boot.control_fd, keys, Command)
    control = Control(hub, server, engine, loaded.card, Watchdog(settings, boot.seat.device), handoff_keys)
    engine.send(Ready(loaded.summary))
    for name, duty in (("adapter", control.run), ("handoff", courier.run)):
        threading.Thread(target=_exit_after, args=[duty], name=name, daemon=True).start()
    _exit_after(lambda: run_steps(hub, loaded.runner))


def _exit_after(duty: Callable[[], None]) -> NoReturn:
    """The process ends with any of its threads, and doesn't wait for a step that is under way."""
    try:
        duty()
    except BaseException:
        log.exception("the rank can't go on")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
