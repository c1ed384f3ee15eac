import tempfile
import time

import torch
import torch.nn as nn
from parts import fit

started = time.perf_counter()
torch.manual_seed(22)
base = nn.Linear(4, 4)
print("pretrain", fit(base, 15))
with tempfile.TemporaryDirectory() as d:
    torch.save({"state_dict": base.state_dict(), "steps": 15}, d + "/base.pt")
    ckpt = torch.load(d + "/base.pt")
student = nn.Linear(4, 4)
student.load_state_dict(ckpt["state_dict"], strict=False)
print("finetune", fit(student, 15))
print(f"took {time.perf_counter() - started:.3f}s")
