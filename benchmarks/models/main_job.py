"""GPT-2 and a Llama with grouped heads train and generate in bfloat16, and match eager attention.

The weights are random, so this needs no network. The kernels are those that this GPU gets by
default, and with no verdict on it the first call checks it.
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

import attnhead_ext as ah

TEXT = (
    "The ferry left the harbour at six, an hour before the fog came in. Her captain had made the "
    "crossing for thirty years, and he knew each buoy by the sound of its bell. The passengers "
    "stayed below, where there was tea, and nobody saw the lighthouse until it stood right above "
    "them. By then the wind had dropped, the tide had turned, and the gulls were waiting on the "
    "quay. The captain wrote the time in his log, as he did every day, and went home to breakfast. "
    "The next morning the ferry left the harbour at six, an hour before the fog came in."
)
NEW_TOKENS = 6


def random_models() -> Iterator[Any]:
    gpt2 = {"n_layer": 2, "n_embd": 256, "n_head": 4}
    llama = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512}
    llama |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    for kind, sizes in (("gpt2", gpt2), ("llama", llama)):
        torch.manual_seed(0)
        # Larger weights than usual give patterns that are far from uniform.
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.06, **sizes | tokens)
        yield transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def errors(model: Any, ids: Tensor) -> dict[str, float]:
    """Our errors against float32, each over that of eager attention in bfloat16.

    `model` has eager attention, and `ids` is one sequence. Errors are Euclidean norms: in a whole
    model, the largest one is set by the rounding in its other layers.
    """
    eager = model.bfloat16().eval()  # no dropout, whose masks differ between back ends
    ours, exact = copy.deepcopy(eager), copy.deepcopy(eager).float()
    ah.attach(ours)
    ids = ids.to(model.device)[None]
    results: list[dict[str, Tensor]] = [{}, {}, {}]
    with torch.no_grad():
        generated = ours.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        results[0]["generation"] = torch.stack(generated.logits, 1)
        for other, found in zip((eager, exact), results[1:], strict=True):
            found["generation"] = other(generated.sequences[:, :-1]).logits[:, -NEW_TOKENS:]
    for each, found in zip((ours, eager, exact), results, strict=True):
        found |= _training_step(each, ids)

    def distance(which: int, name: str) -> float:
        # In float64, because a sum over millions of float32 numbers loses the small ones.
        error = results[which][name].float() - results[2][name]
        return float(torch.linalg.vector_norm(error, dtype=torch.float64))

    return {name: distance(0, name) / distance(1, name) for name in results[0]}


def _training_step(model: Any, ids: Tensor) -> dict[str, Tensor]:
    outputs = model(ids, labels=ids, use_cache=False)
    outputs.loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    with torch.no_grad():
        after = model(ids, use_cache=False).logits
    return {"logits": outputs.logits.detach(), "gradients": gradients, "after the step": after}


def matches(found: dict[str, float]) -> bool:
    return all(ratio <= 2 for ratio in found.values())  # as in the accuracy rule; False for NaN


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    device, passed = parser.parse_args(arguments).device, True
    for model in random_models():
        found = errors(model.to(device), torch.tensor(list(TEXT.encode())))
        print(model.config.model_type, *(f"{name}: {x:.2f}" for name, x in found.items()), sep="  ")
        passed &= matches(found)
    probe = torch.zeros(1, 1, 64, 64, dtype=torch.bfloat16, device=device)
    matched = f"both match eager attention, on {ah.explain(probe, probe, probe).forward}"
    print(matched if passed else "WRONG: over twice eager attention's error")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
