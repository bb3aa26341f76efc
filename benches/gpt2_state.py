"""Writes the benchmark's state: GPT-2 124M with its AdamW moments, 1.49 GB of float32.

The model is really trained for a few steps, since how well a state compresses depends on its bits.
"""

import argparse
import inspect
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
STEPS = 8
CONTEXT = 128


def trained_state() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.train()
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    corpus = inspect.getsource(argparse)
    encoded = AutoTokenizer.from_pretrained(MODEL)(
        corpus, truncation=True, max_length=STEPS * CONTEXT, return_tensors="pt"
    )
    for batch in encoded.input_ids.view(STEPS, 1, CONTEXT):
        adamw.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        adamw.step()
    weights = {f"model.{name}": weight.detach() for name, weight in model.named_parameters()}
    moments = {
        f"optim.{name}.{key}": tensor
        for name, weight in model.named_parameters()
        for key, tensor in adamw.state[weight].items()
        if key != "step"
    }
    return weights | moments


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    output: Path = parser.parse_args().output
    partial = output.with_suffix(".partial")
    save_file(trained_state(), partial)
    partial.rename(output)
