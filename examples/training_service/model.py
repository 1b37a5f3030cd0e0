"""The policy, which has a distribution over tokens for each prompt. Put your own model here."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

PROMPTS = TOKENS = 16


class Rollout(BaseModel, extra="forbid"):
    version: int = Field(ge=0)  # Of the policy that made it.
    prompt: int = Field(ge=0, lt=PROMPTS)
    tokens: list[Annotated[int, Field(ge=0, lt=TOKENS)]] = Field(min_length=1)


def new_weights():
    return np.zeros((PROMPTS, TOKENS))


def probabilities(weights):
    odds = np.exp(weights - weights.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def step(weights, rollouts):
    """One step of REINFORCE. It returns new weights, since the old ones are still being served."""
    policy, gradient = probabilities(weights), np.zeros_like(weights)
    for rollout in rollouts:
        shares = np.bincount(rollout["tokens"], minlength=TOKENS) / len(rollout["tokens"])
        gradient[rollout["prompt"]] += rollout["reward"] * (shares - policy[rollout["prompt"]])
    return weights + gradient
