"""Which ranks a node runs, and each worker's share of the machine."""

import re
from collections import Counter
from dataclasses import replace
from itertools import islice

from msgspec import structs

from adapter.roles import IMAGE_STAGES, TEXT_STAGES, Role
from node.diffusion.families import is_split_by_default, is_staged
from node.engine.weight_memory import copies_held, loaded_bytes
from node.process.machine import Machine
from node.settings import NodeSettings, StartupError, WorkerSpec
from node.weights.checkpoint import Checkpoint

_LIGHT_ROLES = (Role.ENCODE, Role.VAE)  # these do little work per image, so they get no device of their own


def plan_workers(settings: NodeSettings, checkpoint: Checkpoint, machine: Machine) -> list[WorkerSpec]:
    """One spec for each rank: its lead worker's, with the other workers' specs in `followers`."""
    devices, workers = _devices(settings.devices, machine), settings.rank.sharding.workers
    cpu_memory = machine.memory if "cpu" in devices else 0
    roles = _roles(settings, checkpoint, max(1, len(devices) // workers), cpu_memory)
    machine = _less_host_tiers(machine, settings, sum(role not in _LIGHT_ROLES for role in roles))
    worker_roles = [role for role in roles for _ in range(_size(role, workers))]
    # A tower would take the cores from the streams that its rank is there to spare.
    light = () if checkpoint.has_tower and devices == ["cpu"] else _LIGHT_ROLES
    specs = iter(_assign_devices(settings, worker_roles, light, devices, machine))
    planned = []
    for role in roles:
        lead, *followers = group = list(islice(specs, _size(role, workers)))
        used = {spec.device for spec in group}
        if used != {"cpu"} and len(used - {"cpu"}) < len(group):
            raise StartupError(
                f"{settings.rank.sharding} gives a rank {workers} workers, and each needs a GPU of its own, "
                f"but the devices are {', '.join(devices)}. Use fewer workers, or --launcher ray for more hosts."
            )
        planned.append(structs.replace(lead, followers=tuple(followers)))
    return planned


def plan_ray_workers(settings: NodeSettings, checkpoint: Checkpoint, *, gpus: bool) -> list[WorkerSpec]:
    """What to ask of Ray. A worker finds out its memory once it has been placed."""
    if settings.devices not in ((), ("cpu",), ("cuda",)):
        raise StartupError(f"Ray picks the GPUs, so --devices takes cpu or cuda, not {','.join(settings.devices)!r}.")
    device = "cuda:0" if settings.devices == ("cuda",) or (gpus and not settings.devices) else "cpu"
    specs = [
        WorkerSpec(role=role, device=device, threads=settings.ray_cpus) for role in _roles(settings, checkpoint, 1, 0)
    ]
    workers = settings.rank.sharding.workers
    return [structs.replace(spec, followers=(spec,) * (_size(spec.role, workers) - 1)) for spec in specs]


def _less_host_tiers(machine: Machine, settings: NodeSettings, ranks: int) -> Machine:
    each = settings.rank.tiers.host_bytes if settings.rank.tiers else 0
    if each and ranks * each >= machine.memory:
        raise StartupError(
            f"--kv-host-gib {each / 2**30:g} is for each rank, which makes {ranks * each / 2**30:g} GiB here, "
            f"but only {machine.memory / 2**30:.1f} GiB of memory are free. Lower it."
        )
    return replace(machine, memory=machine.memory - ranks * each)


def _size(role: Role, workers: int) -> int:
    return 1 if role in _LIGHT_ROLES else workers


def _roles(settings: NodeSettings, checkpoint: Checkpoint, max_ranks: int, cpu_memory: int) -> tuple[Role, ...]:
    """`max_ranks` is how many ranks can have devices of their own. `cpu_memory` is 0 unless they run on this CPU."""
    model = settings.rank.model
    roles = settings.roles or _default_roles(checkpoint, settings, max_ranks, cpu_memory)
    allowed = [stage.role for stage in (IMAGE_STAGES if checkpoint.is_diffusion else TEXT_STAGES)] + [Role.MIXED]
    if checkpoint.has_tower and model.pictures:
        allowed.insert(0, Role.ENCODE)
    elif model.processor:
        raise StartupError(f"{settings.source} is served with no vision tower. Leave out --mm-processor-kwargs.")
    kind = "an image" if checkpoint.is_diffusion else "a text"
    if wrong := [role for role in roles if role not in allowed]:
        raise StartupError(f"{settings.source} is {kind} model, whose roles are {', '.join(allowed)}; not {wrong[0]}.")
    _check_flags(settings, checkpoint, kind)
    # An encoder has one stage, so a rank that was told to decode would never get work.
    return (Role.MIXED,) * len(roles) if checkpoint.is_encoder else roles


def _check_flags(settings: NodeSettings, checkpoint: Checkpoint, kind: str) -> None:
    """Refuses the flags for sharding and for the cache that this kind of model has no use for."""
    model, sharding = settings.rank.model, settings.rank.sharding
    text_only = sharding.tp * sharding.pp * sharding.dp_attention * sharding.moe_dp
    if (text_only if checkpoint.is_diffusion else sharding.cfg_parallel) > 1:
        flags = "--cfg-parallel and --cp" if checkpoint.is_diffusion else "--tp, --pp, --ep, --dp-attention and --cp"
        raise StartupError(f"{settings.source} is {kind} model, which is sharded by {flags}; not by {sharding}.")
    if checkpoint.is_diffusion and sharding.workers > 1 and not is_staged(checkpoint.pipeline):
        raise StartupError(f"A {checkpoint.pipeline.class_name} can't be sharded. Leave out {sharding}.")
    if (checkpoint.is_diffusion or checkpoint.is_encoder) and model.kv_cache_dtype != "auto":
        raise StartupError(f"{settings.source} keeps no KV cache. Leave out --kv-cache-dtype.")
    if (tiers := settings.rank.tiers) and (checkpoint.is_diffusion or checkpoint.is_encoder):
        flag = "--kv-dir" if tiers.folder else "--kv-host-gib"
        raise StartupError(f"{settings.source} keeps no KV cache, so {flag} has nothing to store. Leave it out.")
    if checkpoint.is_encoder and sharding.workers > 1:
        raise StartupError(f"{settings.source} is an encoder, which is not sharded. Leave out {sharding}.")


def _assign_devices(
    settings: NodeSettings, roles: list[Role], light: tuple[Role, ...], devices: list[str], machine: Machine
) -> list[WorkerSpec]:
    """Gives each worker, listed by its role, a device, cores and a share of memory."""
    busy = [index for index, role in enumerate(roles) if role not in light] or list(range(len(roles)))
    order = range(len(roles)) if len(devices) == len(roles) else busy + [i for i in range(len(roles)) if i not in busy]
    device_of = {index: devices[place % len(devices)] for place, index in enumerate(order)}
    sharing = Counter(device_of.values())
    specs = []
    for index, role in enumerate(roles):
        device = device_of[index]
        if device == "cpu":
            memory = machine.memory * settings.cpu_memory_utilization
        else:
            memory = machine.gpus[int(device.removeprefix("cuda:"))] * settings.gpu_memory_utilization
        cores, threads = _cores(machine, busy.index(index), len(busy)) if index in busy else ((), machine.quota)
        cores = cores if device == "cpu" else ()
        specs.append(
            WorkerSpec(role=role, device=device, cores=cores, threads=threads, memory=int(memory / sharing[device]))
        )
    return specs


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


def _default_roles(checkpoint: Checkpoint, settings: NodeSettings, max_ranks: int, cpu_memory: int) -> tuple[Role, ...]:
    rank = settings.rank
    if checkpoint.is_diffusion:
        split = (Role.ENCODE, *(Role.DENOISE,) * max_ranks, Role.VAE)
        # Earlier releases ran modular pipelines whole, so a command line may list ports for only that many ranks.
        lacks_ports = any(0 < len(ports) < len(split) for ports in (settings.control_ports, settings.handoff_ports))
        if is_staged(checkpoint.pipeline) or (is_split_by_default(checkpoint.pipeline) and not lacks_ports):
            return split
        return (Role.MIXED,) * max_ranks
    if checkpoint.is_encoder:
        return (Role.MIXED,) * max_ranks
    if max_ranks > 1:
        prefills = max(1, max_ranks // 3)
        return (Role.PREFILL,) * prefills + (Role.DECODE,) * (max_ranks - prefills)
    # Two ranks on one GPU would only take turns. On a CPU each has its own cores, but they hold the weights twice, so
    # split only if most of the memory is left for the KV caches.
    draft_bytes = checkpoint.draft.weight_bytes if rank.model.draft_model and checkpoint.draft else 0
    weights = loaded_bytes(checkpoint, rank.model, on_gpu=False) * copies_held(checkpoint, rank.sharding)
    fits_twice = 6 * (weights + draft_bytes) < cpu_memory
    return (Role.PREFILL, Role.DECODE) if fits_twice else (Role.MIXED,)


def _cores(machine: Machine, place: int, ranks: int) -> tuple[tuple[int, ...], int]:
    """The hardware threads that a worker is pinned to, and how many it keeps busy."""
    start, end = place * machine.quota // ranks, (place + 1) * machine.quota // ranks
    # Under a quota, other containers see the same cores, and all would pin themselves to the first few.
    if machine.quota < len(machine.cores) or ranks > machine.quota:
        return (), max(1, end - start)
    return tuple(cpu for core in machine.cores[start:end] for cpu in core), end - start
