import torch
from torch import nn

device = "cpu"
torch.manual_seed(21)
x = torch.randn(480, 9, device=device)
coarse = (x[:, 0] > 0).long()
fine = coarse * 2 + (x[:, 1] > 0).long()

stem = nn.Sequential(nn.Linear(9, 24), nn.ReLU())
main_head, side_head = nn.Linear(24, 4), nn.Linear(24, 2)
everything = nn.ModuleList([stem, main_head, side_head]).to(device)
optimizer = torch.optim.SGD(everything.parameters(), lr=0.2, momentum=0.5)
scaler = torch.amp.GradScaler(device, init_scale=1024.0)
xent = nn.CrossEntropyLoss()

for step in range(30):
    rows = torch.randint(400, (32,))
    optimizer.zero_grad()
    with torch.autocast(device, dtype=torch.float16):
        hidden = stem(x[rows])
        main_loss = xent(main_head(hidden), fine[rows])
        side_loss = 0.4 * xent(side_head(hidden), coarse[rows])
    scaler.scale(main_loss).backward(retain_graph=True)
    side_loss.backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 9:
        print(f"step {step}: main loss {main_loss.item():.3f}")

with torch.no_grad():
    print(f"auxiliary test loss {xent(side_head(stem(x[400:])), coarse[400:]).item():.4f}")
