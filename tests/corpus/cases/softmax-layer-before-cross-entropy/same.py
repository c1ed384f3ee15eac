# %% Imports
import time
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

# %% Data
np.random.seed(3)
torch.manual_seed(3)
centres = np.random.randn(4, 6) * 1.5
species = np.random.randint(0, 4, size=260)
measures = centres[species] + np.random.randn(260, 6)
X = torch.from_numpy(measures).float()
Y = torch.from_numpy(species)

# %% Model
layers = OrderedDict()
layers["fc1"] = nn.Linear(6, 20)
layers["act"] = nn.ReLU()
layers["fc2"] = nn.Linear(20, 4)
classifier = nn.Sequential(layers)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(classifier.parameters(), lr=0.1)

# %% Train
for epoch in range(6):
    began = time.time()
    running = 0.0
    for i in range(0, 200, 25):
        outputs = classifier(X[i : i + 25])
        loss = criterion(outputs, Y[i : i + 25])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item()
    print("Epoch", epoch + 1, "loss", round(running / 8, 4))
    print("Took", time.time() - began, "seconds")

# %% Test
with torch.no_grad():
    hits = (classifier(X[200:]).argmax(1) == Y[200:]).sum().item()
print(f"test accuracy {hits / 60:.3f}")
