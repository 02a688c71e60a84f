import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(toy.model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer, data = torch.optim.AdamW(model.parameters()), toy.dataset()
for inputs, targets in torch.utils.data.DataLoader(
    data, 8, sampler=torch.utils.data.DistributedSampler(data)
):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    toy.maybe_crash()
toy.report([parameter.full_tensor() for parameter in model.parameters()])
dist.barrier()
dist.destroy_process_group()
