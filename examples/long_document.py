"""Reads a long document once into a smaller cache, and answers questions from it.

With no file, the document is a ship's log that is made up here.
"""

import argparse
import random
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnhead_ext as ah

PORTS = ("Tolmouth", "Ardley", "Brenwick", "Selby Sound", "Marrow Bay", "Kestrel Point")
CARGOES = ("wool", "salt", "timber", "apples", "coal", "barley", "slate")
EVENTS = {
    23: "We took on a new cook, whose name is Ingrid.",
    61: "The captain hid the key of the safe in a teapot.",
}
PROMPTS = ["We took on a new cook, whose name is", "The captain hid the key of the safe in"]


def ships_log() -> str:
    choice, days = random.Random(0), []
    for day in range(1, 121):
        cargo = f"{choice.randrange(2, 90)} tons of {choice.choice(CARGOES)}"
        days.append(
            f"Day {day}. {EVENTS.get(day, f'We left {choice.choice(PORTS)} with {cargo}.')}"
        )
    return "\n".join(days)


def main(document: str, prompts: list[str], name: str, keep: float | None) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(name)
    context = tokenizer(document, return_tensors="pt").input_ids
    cache = ah.attach(model).compress(context, keep)
    print(cache, cache.kept, f"These heads kept most: {', '.join(cache.kept.top(6))}", sep="\n")

    for prompt in prompts:
        # The ids are joined, since the joined text might split into other tokens.
        asked = tokenizer(f"\n{prompt}", add_special_tokens=False).input_ids
        ids = context.new_tensor([context[0].tolist() + asked])
        output = model.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            past_key_values=cache.copy(),
            max_new_tokens=6,
        )
        print(prompt, "...", repr(tokenizer.decode(output[0, ids.shape[1] :])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text")
    parser.add_argument("--ask", action="append", help="a sentence to complete; may be repeated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=float, help="a share of the cache; default: measured")
    options = parser.parse_args()
    if options.file and not options.ask:
        parser.error("give a sentence to complete about the file, with --ask")
    text = options.file.read_text("utf-8-sig") if options.file else ships_log()
    main(text, options.ask or PROMPTS, options.model, options.keep)
