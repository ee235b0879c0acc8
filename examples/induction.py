"""Trains two layers of attention on repeated tokens, and watches an induction head form.

Such a head attends to the token after the last copy of the present one (Olsson et al. 2022). The
period varies, so no fixed distance does the job.
"""

import torch
from torch import Tensor, nn

import attnhead_ext as ah

VOCABULARY, TOKENS, WIDTH, HEADS, BATCH = 64, 32, 64, 2, 64


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.unembed = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.positions = nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.first, self.second = (
            ah.MultiheadAttention(WIDTH, HEADS, batch_first=True) for _ in "12"
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the second layer's input."""
        x = self.embed(tokens) + self.positions
        x = x + self.first(x, x, x, need_weights=False, is_causal=True)[0]
        return self.unembed(x + self.second(x, x, x, need_weights=False, is_causal=True)[0]), x


def repeated(periods: Tensor) -> Tensor:
    distinct = torch.rand(len(periods), VOCABULARY).argsort()
    return distinct.gather(1, torch.arange(TOKENS) % periods)


@torch.no_grad()
def induction_scores(model: Model, period: int = 16) -> Tensor:
    _, x = model(repeated(torch.full((BATCH, 1), period)))
    patterns = model.second.patterns(x, x, x, is_causal=True)  # [batch, heads, queries, keys]
    return patterns.diagonal(1 - period, 2, 3)[..., 1:].mean((0, 2))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(301):
    periods = torch.randint(6, 21, (BATCH, 1))
    tokens, is_repeat = repeated(periods), torch.arange(TOKENS - 1) >= periods
    loss = nn.functional.cross_entropy(
        model(tokens)[0][:, :-1][is_repeat], tokens[:, 1:][is_repeat]
    )
    if step % 20 == 0:
        score, head = induction_scores(model).max(0)
        bar = "#" * round(30 * score.item())
        print(f"step {step:4}  loss {loss:.2f}  head 1.{head}  induction score {score:.2f} {bar}")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
