"""Which ranks a node runs, and each one's share of the machine."""

import re
from collections import Counter

from adapter.roles import IMAGE_STAGES, TEXT_STAGES, Role
from node.checkpoint import Checkpoint
from node.image.families import is_staged
from node.machine import Machine
from node.settings import NodeSettings, Seat, StartupError

_BRIEF = (Role.ENCODE, Role.VAE)  # they work for a moment for each image, so they get no device to themselves


def plan_seats(settings: NodeSettings, checkpoint: Checkpoint, machine: Machine) -> list[Seat]:
    devices = _devices(settings.devices, machine)
    roles = settings.roles or _default_roles(checkpoint, devices, machine)
    allowed = [stage.role for stage in (IMAGE_STAGES if checkpoint.draws else TEXT_STAGES)] + [Role.MIXED]
    if wrong := [role for role in roles if role not in allowed]:
        kind = "an image" if checkpoint.draws else "a text"
        raise StartupError(f"{settings.source} is {kind} model, whose roles are {', '.join(allowed)}; not {wrong[0]}.")

    busy = [index for index, role in enumerate(roles) if role not in _BRIEF] or list(range(len(roles)))
    order = range(len(roles)) if len(devices) == len(roles) else busy + [i for i in range(len(roles)) if i not in busy]
    device_of = {index: devices[place % len(devices)] for place, index in enumerate(order)}
    sharing = Counter(device_of.values())
    seats = []
    for index, role in enumerate(roles):
        device = device_of[index]
        if device == "cpu":
            memory = machine.memory * settings.cpu_memory_utilization
        else:
            memory = machine.gpus[int(device.removeprefix("cuda:"))] * settings.gpu_memory_utilization
        cores, threads = _cores(machine, busy.index(index), len(busy)) if index in busy else ((), machine.quota)
        cores = cores if device == "cpu" else ()
        seats.append(Seat(role=role, device=device, cores=cores, threads=threads, memory=int(memory / sharing[device])))
    return seats


def _devices(asked: tuple[str, ...], machine: Machine) -> list[str]:
    gpus = [f"cuda:{index}" for index in range(len(machine.gpus))]
    devices = []
    for device in asked:
        if device != "cpu" and not re.fullmatch(r"cuda(:\d+)?", device):
            raise StartupError(f"--devices takes cpu, cuda or cuda:N, not {device!r}.")
        if device != "cpu" and (not gpus or device not in ("cuda", *gpus)):
            raise StartupError(f"--devices names {device}, but torch sees {len(gpus)} GPUs.")
        devices += gpus if device == "cuda" else [device]
    return devices or gpus or ["cpu"]


def _default_roles(checkpoint: Checkpoint, devices: list[str], machine: Machine) -> tuple[Role, ...]:
    if checkpoint.draws:
        if not is_staged(checkpoint.pipeline_class):
            return (Role.MIXED,) * len(devices)
        return (Role.ENCODE, *(Role.DENOISE,) * len(devices), Role.VAE)
    if len(devices) > 1:
        prefills = max(1, len(devices) // 3)
        return (Role.PREFILL,) * prefills + (Role.DECODE,) * (len(devices) - prefills)
    # Two ranks on one device hold the weights twice, which must leave most of its memory to the caches.
    memory = machine.memory if devices == ["cpu"] else machine.gpus[int(devices[0].removeprefix("cuda:"))]
    return (Role.PREFILL, Role.DECODE) if 6 * checkpoint.weight_bytes < memory else (Role.MIXED,)


def _cores(machine: Machine, place: int, ranks: int) -> tuple[tuple[int, ...], int]:
    """The hardware threads that a rank is pinned to, and how many it keeps busy."""
    start, end = place * machine.quota // ranks, (place + 1) * machine.quota // ranks
    # Under a quota, other containers see the same cores, and all would pin themselves to the first few.
    if machine.quota < len(machine.cores) or ranks > machine.quota:
        return (), max(1, end - start)
    return tuple(cpu for core in machine.cores[start:end] for cpu in core), end - start
