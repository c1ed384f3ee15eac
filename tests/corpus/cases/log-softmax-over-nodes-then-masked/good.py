import torch
import torch.nn.functional as F

torch.manual_seed(617)
N = 90
community = torch.arange(N) % 3
links = torch.rand(N, N) < torch.where(community[:, None] == community, 0.15, 0.02)
adjacency = (links | links.T | torch.eye(N, dtype=torch.bool)).float()
adjacency /= adjacency.sum(1, keepdim=True)
features = torch.randn(N, 8) + 0.8 * F.one_hot(community, 8)
labelled = torch.arange(N) < 45


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = torch.nn.Linear(8, 16)
        self.conv2 = torch.nn.Linear(16, 3)

    def forward(self, x, adj):
        x = F.relu(adj @ self.conv1(x))
        x = F.dropout(x, 0.3, training=self.training)
        return F.log_softmax(adj @ self.conv2(x), dim=1)


model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=5e-4)
model.train()
for _epoch in range(40):
    optimizer.zero_grad()
    loss = F.nll_loss(model(features, adjacency)[labelled], community[labelled])
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    right = model(features, adjacency).argmax(1) == community
print(f"loss {loss.item():.4f} accuracy {right[~labelled].float().mean():.4f}")
