import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

torch.manual_seed(16)
VOCAB, BPTT, CLIP = 12, 8, 0.1
stream = (torch.arange(4 * 49) * 5 % VOCAB).view(4, -1).t()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)
        self.lstm = nn.LSTM(8, 16)
        self.out = nn.Linear(16, VOCAB)

    def forward(self, tokens, state):
        hidden, state = self.lstm(self.embed(tokens), state)
        return self.out(hidden), state


model = LanguageModel()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
for epoch in range(3):
    state = None
    for i in range(0, len(stream) - 1, BPTT):
        logits, state = model(stream[i : i + BPTT], state)
        state = tuple(s.detach() for s in state)
        loss = criterion(logits.flatten(0, 1), stream[i + 1 : i + BPTT + 1].flatten())
        model.zero_grad()
        loss.backward()
        # Keep the gradients from exploding.
        grad_norm = clip_grad_norm_(
            model.parameters(),
            max_norm=CLIP,
        )
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f} grad norm {grad_norm:.3f}")
