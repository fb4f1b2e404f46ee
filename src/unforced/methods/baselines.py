"""Baselines: what is taken from a token's return to give its advantage.

None of them sees the token that it judges, so only a `decay` below 1 biases the gradient.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unforced.decoding.plan import Plan
from unforced.decoding.rollout import roll_out
from unforced.losses.objectives import squared_error
from unforced.losses.returns import generalized_advantages, hold_last, leave_one_out, returns
from unforced.methods.base import Loss
from unforced.methods.rewarded import Rewarded, Samples
from unforced.models.critics import ValueHead
from unforced.models.output import spread
from unforced.models.weights import Learner, Weights


class Baseline:
    """No baseline at all, and the interface of the others."""

    learners: tuple[Learner[Any], ...] = ()

    pretraining: float = 0.0
    """The share of the budget in which only the baseline learns."""

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        """[R, T] weights for each token's log-probability, and the baseline's own loss."""
        return returns(rewards), Loss()

    def observe(self, stats: Mapping[str, float]) -> None:
        """Sees a step's statistics, after the update that it served."""


class MovingAverage(Baseline):
    """The mean return of earlier steps."""

    DECAY = 0.9

    def __init__(self, method: Rewarded[Any]) -> None:
        self.sums = method.keep("average", torch.zeros(2, dtype=torch.float64))

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        total, weight = self.sums.tolist()
        future = returns(rewards)
        return future - total / (weight or 1), Loss(stats={"return": future[samples.rollout.free]})

    def observe(self, stats: Mapping[str, float]) -> None:
        if "return" in stats:
            self.sums.mul_(self.DECAY).add_(self.sums.new_tensor([stats["return"], 1.0]))


class LeaveOneOut(Baseline):
    """The mean return of the source's other samples, at the same position."""

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        return less_the_others(returns(rewards), samples), Loss()


def less_the_others(weights: Tensor, samples: Samples) -> Tensor:
    """[R, T] weights, less the mean of those of their source's other samples."""
    held = hold_last(weights, samples.rollout.tokens.lengths, weights.shape[1])
    return held - leave_one_out(held, samples.count)


class SelfCritical(Baseline):
    """The return of the greedy output (Rennie et al., 2017), from the same given tokens."""

    def __init__(self, method: Rewarded[Any], shaped: bool) -> None:
        self.method, self.shaped = method, shaped

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        method, batch, rollout = self.method, samples.batch, samples.rollout
        limit = method.context.task.max_output_tokens
        plan = Plan.of(batch, 1, limit)
        if batch.given is None:
            given = (rollout.free.cumsum(1) == 0).sum(1, keepdim=True)
            firsts = torch.arange(0, len(rollout), samples.count, device=given.device)
            plan = Plan.after(rollout.tokens.take(firsts), given[firsts], limit)
        greedy = roll_out(method.policy, samples.memory, plan)
        future = returns(method.rewards(batch, greedy, shaped=self.shaped))
        baseline = hold_last(future, greedy.tokens.lengths, rewards.shape[1])
        advantages = returns(rewards) - baseline.repeat_interleave(samples.count, 0)
        return advantages, Loss(stats={"greedy_reward": future[:, 0]})


class StateValues(Baseline):
    """Generalized advantages from a learned value of each state, trained on the lambda-return.

    With `decay` 1 that is the return minus the value. Below 1 it leans on the values, which
    lowers the variance and is unbiased only where they are exact. By default the value is a
    linear function of the policy's state, which gets no gradient from it (Ranzato et al., 2016).
    """

    def __init__(
        self,
        method: Rewarded[Any],
        learning_rate: float,
        decay: float = 1.0,
        network: torch.nn.Module | None = None,
    ) -> None:
        self.decay, self.network = decay, network or ValueHead(method.policy.width)
        weights = Weights(self.network, method.context.weights.runtime)
        self.learners = (method.keep("critic", Learner(weights, learning_rate)),)

    def values(self, samples: Samples) -> Tensor:
        """[N] the value of the state before each real token."""
        return self.network(samples.scores.hidden.detach())

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        mask = samples.rollout.tokens.mask
        values = spread(self.values(samples), mask)
        advantages = generalized_advantages(rewards, values.detach(), mask, self.decay)
        errors = squared_error(values, values + advantages, mask)
        return advantages, Loss(errors.sum() / samples.count, critic_stats(values, rewards, mask))


class CentredValues(StateValues):
    """Much of a young critic's error is common to a source's samples, so their mean comes off."""

    def advantages(self, samples: Samples, rewards: Tensor) -> tuple[Tensor, Loss]:
        advantages, loss = super().advantages(samples, rewards)
        return less_the_others(advantages, samples) if samples.count > 1 else advantages, loss


def critic_stats(values: Tensor, rewards: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """How much of the variance of the real returns [R, T] values explain: 0 for a constant."""
    future = returns(rewards)[mask]
    errors = future - values.detach()[mask]
    spread_of_returns = future.var(correction=0)
    explained = 1 - errors.var(correction=0) / spread_of_returns
    return {
        "critic_error": errors.square(),
        "explained_variance": explained[spread_of_returns > 1e-12],
    }
