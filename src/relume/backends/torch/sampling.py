"""Chooses tokens on the device, for many rows at once, by the rules of `relume.sampling.draw`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relume.backends.backend import Draw, Drawn

_PIECE_VALUES = 1 << 24  # sampled at once; a sort needs several times their memory


def read_logits(logits: Tensor, draws: Sequence[Draw | None]) -> list[NDArray[np.float32] | Drawn]:
    results: dict[int, NDArray[np.float32] | Drawn] = {}
    if any(draws):
        best, tokens = logits[: len(draws)].max(dim=1)  # the first of equals, or else a NaN
        usable = torch.where(best.isfinite(), tokens, -1).tolist()
        sampled = {}
        for row, (draw, token) in enumerate(zip(draws, usable, strict=True)):
            if draw and token >= 0:
                if draw.temperature:
                    sampled[row] = draw
                else:
                    results[row] = Drawn(token, 0.0)
        rows, step = list(sampled), max(1, _PIECE_VALUES // logits.shape[1])
        for some in (rows[first : first + step] for first in range(0, len(rows), step)):
            results.update(zip(some, _sample(logits[some], [sampled[row] for row in some]), strict=True))
    if rest := [row for row in range(len(draws)) if row not in results]:
        results.update(zip(rest, logits[rest].cpu().numpy(), strict=True))
    return [results[row] for row in range(len(draws))]


def _sample(logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
    """The kept tokens lie end to end by id, but those that tie at a filter's cut come last."""
    size = logits.shape[1]
    draws = [draw._replace(top_k=draw.top_k if 0 < draw.top_k < size else size) for draw in draws]
    settings = torch.tensor(draws, dtype=torch.float32, device=logits.device)
    temperature, top_k, top_p, min_p, point = settings.T[:, :, None]
    best = logits.amax(1, keepdim=True)

    def weigh(values: Tensor) -> Tensor:
        return values.sub(best).div_(temperature).exp_()

    # `cut` is the last logit that the filters keep, and `ties` is how many tokens with just that logit they keep.
    cut, ties = torch.full_like(best, -math.inf), torch.zeros_like(best)
    if depth := max((draw.top_k for draw in draws if draw.top_k < size or draw.top_p < 1), default=0):
        ranked = logits.topk(depth).values if depth < size else logits.sort(descending=True).values
        sums = weigh(ranked).masked_fill_(torch.arange(depth, device=logits.device) >= top_k, 0).cumsum(1)
        nucleus = (sums <= top_p * sums[:, -1:]).sum(1, keepdim=True) + 1
        kept = torch.where(top_p < 1, torch.minimum(nucleus, top_k), top_k).clamp(max=depth)
        kept = torch.where(top_p < 1, torch.minimum(kept, (weigh(ranked) >= min_p).sum(1, keepdim=True)), kept)
        cut = torch.where((top_k < size) | (top_p < 1), ranked.gather(1, kept.long() - 1), cut)
        ties = kept - (ranked > cut).sum(1, keepdim=True)

    weights, tie_weight = weigh(logits), weigh(cut)
    weights.masked_fill_((logits <= cut) | (weights < min_p), 0)
    tie_weight.masked_fill_(tie_weight < min_p, 0)
    sums = weights.cumsum(1)
    above = sums[:, -1:].clone()
    total = above + ties * tie_weight
    mass = point * total

    # Parallel sums round unevenly, so a token is taken only if it has weight, whatever the sums say.
    sums.masked_fill_(weights == 0, -1)
    passed = (sums > mass) | (sums == sums.amax(1, keepdim=True))
    tie = torch.minimum(((mass - above) / tie_weight).floor(), ties - 1)
    in_ties = (mass >= above) & (tie_weight > 0)
    if depth:
        passed = torch.where(in_ties, (logits == cut).cumsum(1, dtype=torch.int32) > tie, passed)
    tokens = passed.byte().argmax(1, keepdim=True)
    log_probs = (weigh(logits.gather(1, tokens)) / total).log()
    return list(map(Drawn, tokens.flatten().tolist(), log_probs.flatten().tolist()))
