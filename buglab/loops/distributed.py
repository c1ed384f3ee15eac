"""Train a small language model on several processes, with DDP or, given --shard, with FSDP2.

Start it with `torchrun --nproc-per-node 2 distributed.py`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 3
VOCABULARY, LENGTH, IGNORED = 16, 12, -100
Batches = DataLoader[tuple[torch.Tensor, ...]]


def dialogues(rows: int, generator: torch.Generator) -> TensorDataset:
    """Each row is a prompt of some length and then a reply. Only the reply is scored."""
    strides = torch.randint(1, 3, (rows, LENGTH + 1), generator=generator)
    starts = torch.randint(VOCABULARY, (rows, 1), generator=generator)
    tokens = (starts + strides.cumsum(dim=1)) % VOCABULARY
    in_prompt = torch.arange(LENGTH) < torch.randint(LENGTH, (rows, 1), generator=generator)
    return TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(in_prompt, IGNORED))


@torch.no_grad()
def evaluate(model: nn.Module, loader: Batches, device: torch.device) -> float:
    model.eval()
    total, scored = torch.zeros((), device=device), torch.zeros((), device=device)
    for tokens, labels in loader:
        tokens, labels = tokens.to(device), labels.to(device)
        count = (labels != IGNORED).sum()
        total += nn.functional.nll_loss(model(tokens).flatten(0, 1), labels.flatten()) * count
        scored += count
    # Each rank has seen only its own part of the rows.
    dist.all_reduce(total)
    dist.all_reduce(scored)
    return (total / scored).item()


def fit(device: torch.device, shard: bool) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    data_generator = torch.Generator().manual_seed(5)
    train_set, val_set = dialogues(64, data_generator), dialogues(48, data_generator)
    sampler: DistributedSampler[int] = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, batch_size=8, sampler=sampler)
    val_loader = DataLoader(val_set, 24, sampler=DistributedSampler(val_set, shuffle=False))

    # One seed for the weights, which FSDP2 does not broadcast, and then one each for dropout.
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(
        nn.Embedding(VOCABULARY, 32),
        nn.Linear(32, 64),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(64, VOCABULARY),
        nn.LogSoftmax(dim=-1),
    )
    torch.manual_seed(100 + rank)
    model.to(device)
    if shard:
        from torch.distributed.fsdp import fully_shard  # new in torch 2.6

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device.type, (world_size,)))
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.8)

    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)
        model.train()
        for tokens, labels in train_loader:
            tokens, labels = tokens.to(device), labels.to(device)
            scored = (labels != IGNORED).sum()
            dist.all_reduce(scored)
            optimizer.zero_grad()
            log_probs = model(tokens).flatten(0, 1)
            total = nn.functional.nll_loss(log_probs, labels.flatten(), reduction="sum")
            # The factor undoes the averaging of the ranks' gradients.
            loss = total * world_size / scored
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
            optimizer.step()

        val_loss = evaluate(model, val_loader, device)
        if rank == 0:
            print(f"epoch {epoch}  val {val_loss:.4f}")

    # Sharded weights are saved by all ranks together, with `torch.distributed.checkpoint`.
    if rank == 0 and isinstance(model, DistributedDataParallel):
        torch.save(model.module.state_dict(), "last.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shard", action="store_true", help="use FSDP2 in place of DDP")
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    fit(torch.device(args.device), args.shard)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
