import torch

g = torch.Generator().manual_seed(2024)
X = torch.randn((200, 4), generator=g)
T = (X[:, :1] * X[:, 1:2]).tanh() + 1.0

W1 = torch.randn((4, 20), generator=g) * 0.5
b1 = torch.zeros(20)
W2 = torch.randn((20, 1), generator=g) * 0.1
b2 = torch.zeros(1)
parameters = [W1, b1, W2, b2]
for p in parameters:
    p.requires_grad = True


def predict(inputs):
    return torch.relu(inputs @ W1 + b1) @ W2 + b2


for i in range(50):
    ix = torch.randint(0, 160, (32,), generator=g)
    loss = ((predict(X[ix]) - T[ix]) ** 2).mean()
    for p in parameters:
        p.grad = None
    loss.backward()
    lr = 0.05 if i < 35 else 0.01
    for p in parameters:
        p.data += -lr * p.grad

with torch.no_grad():
    print(f"test MSE {((predict(X[160:]) - T[160:]) ** 2).mean().item():.4f}")
