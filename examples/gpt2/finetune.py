"""Fine-tunes GPT-2 with FSDP2. Run it again, on any number of ranks, and it continues.

torchrun --nproc-per-node 2 finetune.py out --text book.txt --steps 10
torchrun --nproc-per-node 3 finetune.py out --text book.txt --steps 20
shardkeep export out/run out/hf/model.safetensors --only model
python compare.py out
"""

import argparse
import itertools
import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import shardkeep as sk
from shardkeep.torch import DataLoader, convert_dropout

GLOBAL_BATCH, LENGTH = 6, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or `tiny`")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("shardkeep").setLevel(logging.INFO)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    if arguments.model == "tiny":
        sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        tokens = torch.tensor(list(arguments.text.read_bytes()))
    else:
        model = GPT2LMHeadModel.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = torch.tensor(tokenizer.encode(arguments.text.read_text(), verbose=False))
    if rank == 0:
        model.config.save_pretrained(arguments.out / "hf")
    convert_dropout(model)

    mesh = init_device_mesh(device.type, (size,))
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    samples = tokens.unfold(0, LENGTH, LENGTH)
    loader = DataLoader(samples, GLOBAL_BATCH, shuffle=True, pad=True)
    state = {"model": model.train(), "optim": optimizer, "sched": scheduler, "data": loader}

    run, every = arguments.out / "run", arguments.save_every
    with sk.Checkpointer(run, state, every_steps=every, keep_last=2, overlap=True) as ckpt:
        ckpt.resume()
        while loader.step < arguments.steps:
            for batch in itertools.islice(loader, arguments.steps - loader.step):
                batch = batch.to(device)
                loss = model(batch, labels=batch).loss * loader.weight
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                dist.all_reduce(total := loss.detach())
                if rank == 0:
                    print(f"step {loader.step}: loss {total.item() / size:.4f}", flush=True)
                if ckpt.step(loader.step):
                    return
        ckpt.save(loader.step)

    # What compare.py checks the exported model against.
    with torch.no_grad():
        logits = model.eval()(samples[:1].to(device)).logits
    sk.save({"tokens": samples[:1], "logits": logits}, arguments.out / "probe")


if __name__ == "__main__":
    try:
        main()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
