"""Run by torchrun: trains on this rank's half of each batch, and saves the weights in a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from support import leave_process_group
from whole_model import Model, draw_batch, train_step


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.lstm, mesh=mesh)
    return fully_shard(model, mesh=mesh)


dist.init_process_group("gloo")
for name, wrap in {"ddp": DistributedDataParallel, "fsdp2": shard}.items():
    torch.manual_seed(0)
    model = wrap(Model().double())
    for _ in range(3):
        batch = draw_batch("cpu", torch.float64)
        train_step(model, [x.chunk(dist.get_world_size())[dist.get_rank()] for x in batch])
    weights = [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()]
    if dist.get_rank() == 0:
        torch.save(torch.cat([x.detach().flatten() for x in weights]), Path(sys.argv[1]) / name)
leave_process_group()
