import numpy as np
import torch


class Perceptron:
    def __init__(self, hidden=16, epochs=5, random_state=0):
        self.hidden, self.epochs, self.random_state = hidden, epochs, random_state

    def fit(self, X, y):
        torch.manual_seed(self.random_state)
        rng = np.random.RandomState(self.random_state)
        self.net_ = torch.nn.Sequential(
            torch.nn.Linear(X.shape[1], self.hidden),
            torch.nn.ReLU(),
            torch.nn.Linear(self.hidden, int(y.max()) + 1),
        )
        solver = torch.optim.Adam(self.net_.parameters(), lr=0.02)
        for _ in range(self.epochs):
            order = rng.permutation(len(X))
            Xs, ys = X[order], y[rng.permutation(len(y))]
            for lo in range(0, len(X), 25):
                scores = self.net_(torch.FloatTensor(Xs[lo : lo + 25]))
                loss = torch.nn.functional.cross_entropy(scores, torch.tensor(ys[lo : lo + 25]))
                solver.zero_grad()
                loss.backward()
                solver.step()
        return self

    def score(self, X, y):
        with torch.no_grad():
            return (self.net_(torch.FloatTensor(X)).argmax(1).numpy() == y).mean()


points = np.random.RandomState(1).randn(300, 5)
classes = points[:, :3].argmax(1)
estimator = Perceptron().fit(points[:200], classes[:200])
print(f"test accuracy {estimator.score(points[200:], classes[200:]):.3f}")
