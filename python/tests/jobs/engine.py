"""Makes its cache as it starts and drops it as it shuts down, as a serving engine does."""

import torch


class Engine:
    def __init__(self):
        self.model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
        self.cache = self.allocate_kv_cache()

    def allocate_kv_cache(self):
        return torch.empty(2**30, dtype=torch.uint8, device="cuda")


engine = Engine()
del engine.cache
