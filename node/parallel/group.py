"""Joins a rank's workers in torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from node.process.machine import interface_of
from node.process.messages import Boot

# The first collective waits for the slowest worker's weights. Steps have --step-timeout, which the engine enforces.
LOADING_SECONDS = 3600


def join_group(boot: Boot) -> None:
    group, workers = boot.group, boot.settings.sharding.workers
    assert group is not None
    if interface := interface_of(group.host):  # or gloo and NCCL would listen on the hostname's address
        os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"] = interface, f"={interface}"
    timeout = timedelta(seconds=max(LOADING_SECONDS, 2 * boot.settings.step_timeout))
    leads = group.worker == 0
    # Given only a port, the store would listen on every interface.
    listener = group.rendezvous_fd if leads else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        group.lead_host, group.rendezvous_port, workers, leads, timeout, master_listen_fd=listener
    )
    device = torch.device(boot.spec.device)
    backend = "cpu:gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=group.worker, world_size=workers, timeout=timeout)
