"""Clipping of DTensor gradients, such as FSDP2's: each rank reduces its shards, and they meet."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def any_is_sharded(grads: list[Tensor]) -> bool:
    """Imports torch.distributed.tensor, which is slow, only if there is a tensor subclass."""
    if set(map(type, grads)) == {Tensor} or not torch.distributed.is_available():
        return False
    from torch.distributed.tensor import DTensor

    return any(isinstance(grad, DTensor) for grad in grads)


def _local_norm(shards: list[Tensor], order: float) -> Tensor:
    """In float64. A rank that holds no element gives what leaves the other ranks' norm as it is."""
    if any(shard.numel() for shard in shards):
        norm: Tensor = torch.ops.seqfuse._total_norm(shards, order)[1]
        return norm
    return shards[0].new_full((), math.inf if order < 0 else 0, dtype=torch.float64)


def _joint_norm(norms: list[Tensor], order: float) -> Tensor:
    """The norm of parts, from theirs."""
    norm: Tensor = torch.ops.seqfuse._reduce_list(norms, "vector_norm", order, None)
    return norm


def _across_ranks(norm: Tensor, mesh: "DeviceMesh", axis: int, order: float) -> Tensor:
    """Gathers norms, since a sum of their powers could overflow, and a maximum drop a NaN."""
    from torch.distributed._functional_collectives import all_gather_tensor, wait_tensor

    norms = all_gather_tensor(norm.reshape(1).to(mesh.device_type), 0, (mesh, axis))
    return _joint_norm([wait_tensor(norms)], order)


@torch.no_grad()
def clip_grad_norm_(
    grads: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    """Every rank of the meshes must call it. A plain tensor counts as the same on all ranks."""
    from torch.distributed.tensor import DTensor, Replicate

    # By mesh, the mesh's axes that the gradients are split along, and device.
    groups: dict[tuple[DeviceMesh | None, tuple[int, ...], torch.device], list[Tensor]]
    groups = defaultdict(list)
    scaled: dict[torch.device, list[Tensor]] = defaultdict(list)
    meshes = []
    for grad in grads:
        if not isinstance(grad, DTensor):
            groups[None, (), grad.device].append(grad)
            scaled[grad.device].append(grad)
            continue
        meshes.append(grad.device_mesh)
        local = whole = grad.to_local()
        placements = [Replicate() if p.is_partial() else p for p in grad.placements]
        if tuple(placements) != grad.placements:  # a pending sum has no norm until it is taken
            whole = grad.redistribute(placements=placements).to_local()
        axes = tuple(axis for axis, p in enumerate(placements) if not p.is_replicate())
        groups[grad.device_mesh, axes, local.device].append(whole)
        scaled[local.device].append(local)

    device = next(iter(scaled))
    norms = []
    for (mesh, axes, _), shards in groups.items():
        # As in PyTorch, order 0 counts the tensors that are not all zeros.
        for part in [shards] if order else [[shard] for shard in shards]:
            norm = _local_norm(part, order)
            for axis in axes:
                assert mesh is not None
                norm = _across_ranks(norm, mesh, axis, order)
            norms.append(norm.to(device))
    norm = norms[0] if order and len(norms) == 1 else _joint_norm(norms, order)
    for where, shards in scaled.items():
        torch.ops.seqfuse._clip_(shards, norm.to(where), max_norm, error_if_nonfinite)
    if all(grad.dtype != torch.float64 for grad in grads):
        norm = norm.float()
    # As in PyTorch, the result is a DTensor, on which callers use full_tensor() or item().
    return DTensor.from_local(norm, meshes[0], [Replicate()] * meshes[0].ndim, run_check=False)
