"""Random mixtures of what an attached model is used with, against plain hooks on eager attention.

The reference takes each example alone and whole: with no padding, packing, cache or pruning.
"""

import copy
import pickle
import random
from contextlib import ExitStack

import pytest
import torch
import transformers

import attnhead_ext as ah
from hooked import SITES, Pair, in_turn, replacing
from models import assert_near

HEADS = [(layer, head) for layer in range(3) for head in range(6)]
NEW_TOKENS, BEAMS = 4, 2


def names(heads):
    return [f"{layer}.{head}" for layer, head in heads]


class Mixture:
    def __init__(self, seed):
        self.random = own = random.Random(seed)
        self.kind = own.choice(["gpt2", "llama", "mistral", "gemma2", "gpt_neox", "bert"])
        ways = ["left", "right", "packed", "steps", "generate", "chunks", "beams"]
        self.way = "right" if self.kind == "bert" else own.choice(ways)
        self.pair = Pair(self.kind)
        self.model = self.pair.model
        lengths = [own.randint(7, 12) for _ in range(own.randint(1, 3))]
        self.examples = [torch.tensor([own.randrange(3, 97) for _ in range(n)]) for n in lengths]
        self.source = torch.tensor([[own.randrange(3, 97) for _ in range(9)]])
        self.gone, self.blocks = own.sample(HEADS, own.choice([0, 0, 2, 7])), []
        steps = [self.prune, own.choice([lambda: None, self.copy, self.pickle])]
        for step in own.sample(steps, 2):
            step()
        self.left = [x for x in HEADS if x not in self.gone]

    def prune(self):
        ah.attach(self.model).prune(names(self.gone))

    def copy(self):
        self.model = copy.deepcopy(self.model)

    def pickle(self):
        self.model = pickle.loads(pickle.dumps(self.model))

    def open_ablation(self, stack):
        own = self.random
        heads, site = own.sample(self.left, 3), own.choice(SITES)
        has_indices = self.way not in ("packed", "chunks") and own.random() < 0.5
        positions = (
            own.choice([[0, -1], [2], slice(3, None), slice(-3, -1)]) if has_indices else None
        )
        values, options = torch.zeros_like, {"site": site, "positions": positions}
        if site != "pattern" and own.random() < 0.5:
            _, seen = self.reference(self.source[0], self.source.shape[1])
            values = {place: x.mean((0, 1)) for place, x in seen.items()}
            options |= {"mode": "mean", "source": self.source}
        stack.enter_context(ah.attach(self.model).ablate(names(heads), **options))
        self.blocks.append((set(heads), site, values, positions))

    @torch.no_grad()
    def reference(self, ids, prompt):
        edits = [replacing(set(self.gone), "out", torch.zeros_like)]
        for heads, site, values, positions in self.blocks:
            tokens = torch.zeros(1, len(ids), dtype=torch.bool)
            is_open = positions is None or (isinstance(positions, slice) and positions.stop is None)
            tokens[0, torch.arange(len(ids) if is_open else prompt)[positions or slice(None)]] = (
                True
            )
            edits.append(replacing(heads, site, values, tokens))
        outputs, seen = self.pair.run({"input_ids": ids[None]}, in_turn(*edits))
        return outputs.logits[0], seen

    def padded(self, side):
        ids = torch.nn.utils.rnn.pad_sequence(self.examples, True, padding_side=side)
        positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "position_ids": positions}

    def cache(self):
        return self.random.choice(
            [
                lambda: transformers.DynamicCache(config=self.model.config),
                lambda: transformers.StaticCache(self.model.config, max_cache_len=20),
                ah.attach(self.model).cache,
            ]
        )()

    def run(self):
        """For each example: its tokens, its last logits, and where a recording has them."""
        if self.way == "packed":
            lengths = [len(x) for x in self.examples]
            positions = torch.cat([*map(torch.arange, lengths)])[None]
            ids = torch.cat(self.examples)[None]
            logits = self.model(ids, position_ids=positions, use_cache=False).logits[0]
            places = torch.arange(sum(lengths)).split(lengths)
            return [(x, logits[at], (0, at)) for x, at in zip(self.examples, places, strict=True)]
        given = self.padded("right" if self.way == "right" else "left")
        ids = given["input_ids"]
        if self.way in ("left", "right"):
            logits = self.model(**given).logits
        elif self.way == "steps":
            ids, logits = self.in_steps(given)
        else:
            return self.generated(given)
        real = [x.nonzero()[:, 0] for x in ids]
        return [(ids[row, at], logits[row, at], (row, at)) for row, at in enumerate(real)]

    def in_steps(self, given):
        cache, ids, parts = self.cache(), given["input_ids"], []
        for count in (0, 1, 1):
            ids = torch.cat([ids, torch.randint(3, 97, (len(ids), count))], 1)
            new = slice(-count or 0, None)
            positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)[:, new]
            options = {"attention_mask": (ids > 0).long(), "position_ids": positions}
            parts.append(self.model(ids[:, new], past_key_values=cache, **options).logits)
        return ids, torch.cat(parts, 1)

    def generated(self, given):
        options = {"max_new_tokens": NEW_TOKENS, "suppress_tokens": [0], "output_logits": True}
        options |= {"chunks": {"prefill_chunk_size": 5}, "beams": {"num_beams": BEAMS}}.get(
            self.way, {}
        )
        del given["position_ids"]
        found = self.model.generate(
            **given, **options, past_key_values=self.cache(), return_dict_in_generate=True
        )
        logits, rows = torch.stack(found.logits, 1).double(), []
        for row, ids in enumerate(found.sequences[:, :-1]):
            own = logits[row]
            if self.way == "beams":
                own = logits[found.beam_indices[row].long(), torch.arange(NEW_TOKENS)]
            rows.append((ids[at := ids.nonzero()[:, 0]], own, (row, at)))
        return rows


@pytest.mark.parametrize("seed", range(150))
@torch.no_grad()
def test_any_mixture(seed):
    mixture = Mixture(seed)
    (layer, head), count = mixture.random.choice(mixture.left), mixture.random.randint(1, 3)
    name, recorded_at = f"{layer}.{head}", mixture.random.randint(0, count)
    with ExitStack() as stack:
        for block in range(count + 1):
            if block == recorded_at:
                recording = stack.enter_context(
                    ah.attach(mixture.model).record(name, activations=name)
                )
            else:
                mixture.open_ablation(stack)
        rows = mixture.run()
    for example, (ids, logits, (row, at)) in zip(mixture.examples, rows, strict=True):
        expected, seen = mixture.reference(ids, len(example))
        assert_near(logits, expected[-len(logits) :])
        if mixture.way == "beams":
            continue  # whose rows a recording refuses, if any has moved
        pattern = seen[layer, 0, "pattern"][0, :, head]
        torch.testing.assert_close(
            recording.pattern(name)[row][at][:, at], pattern, rtol=0, atol=1e-5
        )
        torch.testing.assert_close(
            recording.stats(name).key_mass[row, at], pattern.sum(0), rtol=0, atol=1e-5
        )
        for site in ("k", "out"):
            found, own = recording.activation(name, site)[row, at], seen[layer, 0, site][0, :, head]
            torch.testing.assert_close(found, own, rtol=1e-5, atol=1e-5)
