"""The commands on the report's page of runs, given again in an empty store."""

import shlex

import pages
import pytest
import torch
from planted_scores import HOSTILE
from safetensors.torch import save_file

import tempbench
from tempbench.shipped import shipped
from tempbench.sparse import Codes


@pytest.mark.slow
def test_each_command_makes_the_same_cache_or_run_again(
    cli, chromium, models, corpus, tmp_path, sketches
):
    small = "--d-sae 24 --steps 2 --batch-size 4"
    generator = torch.Generator().manual_seed(0)
    weights = {"W_enc": (40, 24), "W_dec": (24, 40), "b_enc": (24,), "b_dec": (40,)}
    file = tmp_path / "my sae.safetensors"
    save_file({name: torch.randn(n, generator=generator) for name, n in weights.items()}, file)
    text = f"cache {models()} --data {corpus} --context 20"
    for command in [
        f"{text} --layer 2 --stream --sequences 30 --set held_out=0.2",
        f"train topk {small} --k-pos 1",
        f"{text} --layer 0-4 --set chunks=true --name '-my cache'",
        f"train {','.join(shipped('locked_archs'))} {small} --k-pos 1",
        f"train txc-base {small} --window 3 --k-win 2 --layer 1 --lr 1e-5 --seed 0,7"
        " --set lr_decay=0.25 --set skip_outliers=true --set aux_weight=0 --set eval_every=1",
        f"train txc-pro {small} --k-pos 1 --window 6 --set groups=0.5,1"
        f" --name {shlex.quote(HOSTILE)}",
        "cache denoising --sequences 6 --set held_out_sequences=5 --set rho=0.5",
        f"train stacked {small} --window 2 --k-win 4",
        f"train topk,txc-conv {small} --k-pos 1 --set preset=paper,tuned",
        f"import '{file}' --activation topk --k-pos 3 --no-subtract-bias --set centred=true",
        f"import '{file}' --activation relu --subtract-bias --set unit_decoder=true --name theirs",
    ]:
        cli(*shlex.split(command))
    bench = tempbench.Bench(cli.store)
    tensors = torch.randn(8, 6, 4, generator=generator)
    bench.cache(tensors, held_out=0.25, name="given")
    dictionary = tempbench.wrap(lambda x: x.relu(), d_in=4, d_sae=4, layer=0, window=1)
    bench.add(dictionary, name="mine", cache="given")
    bench.train(Mean, cache="given", name="mean", window=2, d_sae=4, k_pos=1, steps=2, batch_size=4)
    cli("report", "--out", tmp_path / "out")
    with pages.opened(chromium, tmp_path / "out/runs.html") as page:
        commands = page.locator(".command").all_text_contents()

    sql = "SELECT key, name, status FROM work ORDER BY key"
    made, cli.store = cli.sql(sql), tmp_path / "again"
    names = {"tensors": tensors, "dictionary": dictionary, "architecture": Mean}
    for command in commands:
        if command.startswith("bench."):
            exec(command, names | {"bench": tempbench.Bench(cli.store)})
        else:
            cli(*shlex.split(command)[1:])
    assert cli.sql(sql) == made and len(commands) == len(made)


class Mean(tempbench.Dictionary):
    """A user's own architecture."""

    def __init__(self, config: tempbench.DictionaryConfig, generator):
        super().__init__()
        self.config = config
        self.W = torch.nn.Parameter(torch.randn(config.d_sae, config.d_in, generator=generator))

    def encode_windows(self, windows):
        return Codes.from_dense((windows.mean(1) @ self.W.T).relu())

    def decode_windows(self, codes):
        return (codes.to_dense() @ self.W)[:, None].expand(-1, self.config.slots, -1)
