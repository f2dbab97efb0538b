"""Score a SAELens SAE, as the object that you have in hand, beside a temporal crosscoder.

    python examples/saelens_sae.py [MODEL] [STEPS]

The SAE is trained here for want of a published one. Yours may come from `SAE.from_pretrained`.
"""

import sys

import torch
from sae_lens import TopKSAE, TopKSAEConfig

import tempbench
from tempbench.activations import as_cache

model = sys.argv[1] if len(sys.argv) > 1 else "pythia-70m-deduped"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
bench = tempbench.Bench()
cache = bench.cache(model, layer=3, data="python-docs", sequences=min(1200, 20 + steps))
txc = bench.train(
    "txc-base", cache=cache, d_sae=1024, steps=steps, batch_size=384, lr=1e-3, warmup_steps=100
)

torch.manual_seed(0)
tokens = torch.cat([row.x for row in as_cache(cache.path).rows(held_out=False)])
sae = TopKSAE(TopKSAEConfig(d_in=tokens.shape[1], d_sae=1024, k=20))
optimiser = torch.optim.Adam(sae.parameters(), lr=1e-3)
for _ in range(steps):
    x = tokens[torch.randint(len(tokens), (384,))]
    optimiser.zero_grad()
    (sae(x) - x).square().mean().backward()
    optimiser.step()

wrapped = tempbench.wrap(sae.encode, decode=sae.decode, d_in=sae.cfg.d_in, d_sae=1024, layer=3)
added = bench.add(wrapped, name="saelens-topk", cache=cache)
print(bench.eval("core", [txc, added], sequences=20))
print(bench.eval("probing", [txc, added], data="python-docs", group_column="file", per_class=50))
