"""Small Hugging Face models in graph modes, sound and with planted faults.

From tests/: python -m support.hugging_face_modes --mode aot_eager
"""

import argparse
import itertools
import time

import torch
from transformers import AutoConfig, AutoModel

from opspec_torch import assert_modes_agree

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
PLANTED_IN = {"bert": "encoder.layer.1.intermediate", "gpt2": "h.0.mlp", "llama": "layers.1.mlp"}
FAULTS = {
    "sound": None,
    "forward": lambda y: y * 1.05,
    "backward": lambda y: y + (y - y.detach()) / 10,
}


def plant(module, fault):
    class Faulty(type(module)):
        def forward(self, *args):
            y = super().forward(*args)
            return fault(y) if torch.compiler.is_compiling() else y

    module.__class__ = Faulty


def check(name, dtype, mode, fault=None):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(name, **SIZES)).to(dtype)
    if fault:
        plant(model.get_submodule(PLANTED_IN[name]), fault)
    batches = [({"input_ids": torch.randint(50, (2, 8))}, torch.randn(2, 8, 32, dtype=dtype))]

    def loss(outputs, target):
        return (outputs.last_hidden_state * target).mean()

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return assert_modes_agree(model, optimizer, loss, batches, mode=mode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", nargs="+", default=["aot_eager", "inductor"])
    parser.add_argument("--model", nargs="+", default=list(PLANTED_IN))
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--fault", nargs="+", default=list(FAULTS))
    options = parser.parse_args()
    runs = itertools.product(options.mode, options.fault, options.model, options.dtype)
    for mode, fault, name, dtype in runs:
        start = time.monotonic()
        try:
            verdict = check(name, getattr(torch, dtype), mode, FAULTS[fault])
        except AssertionError as error:
            verdict = error
        print(
            f"{name} {dtype} {mode} {fault} ({time.monotonic() - start:.0f} s): {verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
