"""Finds the heads that fetch a fact, cuts them off from it, and steers them to another."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnhead_ext as ah

NAME, HEADS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20
FILLER = " The tide came in, and the boats rose with it. The gulls slept on the pier." * 6
PARTS = {
    "start": f"Harbour log.{FILLER} Some say that the password is",
    "rival": " walrus",
    "middle": f".{FILLER} The password for the lighthouse is",
    "fact": " violin",
    "question": f".{FILLER} The password for the lighthouse is",
}

model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer, heads = AutoTokenizer.from_pretrained(NAME), ah.attach(model)
tokens: list[int] = []
spans = {}
for name, text in PARTS.items():
    own = tokenizer(text).input_ids
    spans[name] = slice(len(tokens), len(tokens) + len(own))
    tokens += own
answering = slice(-1, None)  # the prompt's last token, and all that are generated


def answer(label: str, block: AbstractContextManager[Any] | None = None) -> None:
    with block or nullcontext():
        ids = model.generate(torch.tensor([tokens]), max_new_tokens=3, do_sample=False)
    print(f"{label}: {tokenizer.decode(ids[0, len(tokens) :])!r}")


with heads.record(spans={"fact": spans["fact"]}) as recording:
    answer("As it is")
masses = {
    name: float(recording.mass(name, "fact")[0, len(tokens) - 1 :].mean()) for name in heads.names
}
found = sorted(masses, key=masses.__getitem__, reverse=True)[:HEADS]
print("Weight on the fact:", *(f"{name} ({masses[name]:.2f})" for name in found[:4]))

controls = heads.random(HEADS, exclude=found)
for label, names in (("Knocked out", found), ("Random heads knocked out", controls)):
    answer(label, heads.reweight(names, 0, keys=spans["fact"], queries=answering))
for label, names in (("Steered", found), ("Random heads steered", controls)):
    answer(label, heads.reweight(names, 100, keys=spans["rival"], queries=answering))
