"""Train a small causal transformer on padded sentences, with a checkpoint that resumes exactly."""

import argparse
import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4
MICRO_BATCHES = 2  # for each update
WARMUP_UPDATES = 5
CHECKPOINT = "checkpoint.pt"
PAD, IGNORED = 0, -100
WIDTH, CONTEXT = 32, 12
Batches = DataLoader[tuple[Tensor, ...]]

VERBS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "cats": "purr", "dogs": "bark"}
ADJECTIVES = ["old", "small", "grey", "hungry"]
PLACES = ["barn", "gate", "pond"]
WORDS = ["<pad>", "<s>", "</s>", "the", "by", *VERBS, *VERBS.values(), *ADJECTIVES, *PLACES]


def sentence(rng: random.Random) -> Tensor:
    """The verb follows from a noun that may be four words back, so the model has to attend."""
    noun = rng.choice(list(VERBS))
    words = ["<s>", "the", *rng.sample(ADJECTIVES, rng.randint(0, 3)), noun]
    if rng.random() < 0.5:
        words += ["by", "the", rng.choice(PLACES)]
    return torch.tensor([WORDS.index(word) for word in [*words, VERBS[noun], "</s>"]])


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH, padding_idx=PAD)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(WORDS))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.size(1)
        # True marks what a position must not see: the words after it, and the padding.
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        padding = tokens == PAD
        hidden = self.words(tokens) + self.positions(torch.arange(length, device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden, src_mask=future, src_key_padding_mask=padding)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def loaders() -> tuple[Batches, Batches]:
    # The data has a generator of its own, so that a new seed changes the run and not the task.
    rng = random.Random(4)
    sentences = [sentence(rng) for _ in range(184)]
    tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PAD)
    # Each position predicts the next word, and padding is no word.
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    labels = labels.masked_fill(labels == PAD, IGNORED)
    train_set = TensorDataset(inputs[:120], labels[:120])
    val_set = TensorDataset(inputs[120:], labels[120:])
    return DataLoader(train_set, batch_size=24, shuffle=True), DataLoader(val_set, batch_size=32)


@torch.no_grad()
def evaluate(model: nn.Module, loader: Batches, device: torch.device) -> float:
    model.eval()
    total, words = 0.0, 0
    for inputs, labels in loader:
        inputs, labels = inputs.to(device), labels.to(device)
        logits = model(inputs)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
        counted = int((labels != IGNORED).sum())
        total += loss.item() * counted
        words += counted
    return total / words


def train(device: torch.device, resume: bool, last_epoch: int) -> None:
    train_loader, val_loader = loaders()
    planned_updates = EPOCHS * len(train_loader)

    def warm_up_then_cosine(update: int) -> float:
        if update < WARMUP_UPDATES:
            return (update + 1) / WARMUP_UPDATES
        progress = (update - WARMUP_UPDATES) / (planned_updates - WARMUP_UPDATES)
        return 0.5 * (1 + math.cos(math.pi * progress))

    torch.manual_seed(0)
    model = LanguageModel()
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)

    first_epoch = 1
    if resume:
        checkpoint = torch.load(CHECKPOINT, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        scheduler.load_state_dict(checkpoint["scheduler"])
        torch.set_rng_state(checkpoint["rng"])  # the shuffle and dropout draw from it
        if device.type == "cuda":
            torch.cuda.set_rng_state(checkpoint["cuda_rng"], device)
        first_epoch = checkpoint["epoch"] + 1

    for epoch in range(first_epoch, last_epoch + 1):
        model.train()
        train_sum = torch.zeros((), device=device)
        for batch_inputs, batch_labels in train_loader:
            batch_inputs, batch_labels = batch_inputs.to(device), batch_labels.to(device)
            words = (batch_labels != IGNORED).sum()
            optimizer.zero_grad()
            for inputs, labels in zip(
                batch_inputs.chunk(MICRO_BATCHES), batch_labels.chunk(MICRO_BATCHES), strict=True
            ):
                logits = model(inputs)
                loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
                # Micro-batches hold unequal numbers of words, so each counts by its share of them.
                loss = loss * (labels != IGNORED).sum() / words
                loss.backward()
                train_sum += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
            scheduler.step()

        val_loss = evaluate(model, val_loader, device)
        train_loss = train_sum.item() / len(train_loader)
        print(f"epoch {epoch}  train {train_loss:.4f}  val {val_loss:.4f}")
        checkpoint = {
            "epoch": epoch,
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        torch.save(checkpoint, CHECKPOINT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--resume", action="store_true", help=f"go on from {CHECKPOINT}")
    parser.add_argument(
        "--restart-after",
        type=int,
        metavar="EPOCH",
        help="rehearse an interruption: stop there, build everything anew, and resume",
    )
    args = parser.parse_args()
    device = torch.device(args.device)

    if args.restart_after:
        train(device, args.resume, args.restart_after)
    train(device, args.resume or bool(args.restart_after), EPOCHS)


if __name__ == "__main__":
    main()
