"""PPO: a value head, on the policy's last hidden states, gives each token its advantage."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from agl import UsageError
from agl.plugin import ScoredRollout, skip_reason
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import PPOOptions
from agl_algorithm_rl._policy_update import policy_update

FORMAT = 1
_FILE = "value_head.pt"
_VALUE_EPOCHS = 16


def token_rewards(rollout: ScoredRollout) -> list[float]:
    """A call's step reward comes at its last token, and the outcome at the rollout's."""
    rewards = []
    for call, step_reward in zip(rollout.calls, rollout.step_rewards, strict=True):
        rewards += [0.0] * (len(call.response_ids) - 1) + [step_reward]
    rewards[-1] += rollout.reward
    return rewards


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    advantages, ahead, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        ahead = reward + gamma * next_value - value + gamma * lam * ahead
        advantages.append(ahead)
        next_value = value
    return advantages[::-1]


def whitened(values: torch.Tensor) -> torch.Tensor:
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()


def value_loss(
    values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float | None
) -> torch.Tensor:
    clipped = values if clip is None else values.clamp(old - clip, old + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


class ValueHead:
    """A linear layer on detached states, so that fitting it does not change the policy."""

    def __init__(self, width: int, options: PPOOptions) -> None:
        self.weights = torch.zeros(width + 1, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.weights], options.value_learning_rate)
        self._options = options

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        # Scaled so that one of Adam's steps moves a value as much whatever the model's width.
        features = torch.nn.functional.normalize(states, dim=-1, p=1) * 32
        return features @ self.weights[:-1] + self.weights[-1]

    def fit(self, states: torch.Tensor, old: torch.Tensor, returns: torch.Tensor) -> float:
        """Returns the loss before fitting."""
        losses = []
        for _ in range(_VALUE_EPOCHS):
            loss = value_loss(self(states), old, returns, self._options.value_clip)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses[0]


class PPO(Loop[PPOOptions]):
    Options = PPOOptions
    _head: ValueHead | None = None

    async def prepare(self) -> None:
        await self.learner.hidden_states([])  # a learner that lacks them fails before any rollout
        if self.options.kl_coef:
            await self.keep_reference()

    async def assemble(self, groups: Groups) -> Batch:
        batch, options = Batch(), self.options
        # PPO compares the whole step, so a failure ranks below all of it, even in a group of one.
        step = list(itertools.chain(*groups))
        rollouts = list(itertools.chain(*batch.subgroups([step], self.run.selects, options)))
        rewards = list(map(token_rewards, rollouts))
        if reason := skip_reason(rollouts):
            # Whitening would blow the value head's errors up into a full step.
            batch.drop(rollouts, reason)
            return batch
        calls = [call for rollout in rollouts for call in rollout.calls]
        states = torch.cat(await self.learner.hidden_states(calls))
        head = self._head = self._head or ValueHead(states.shape[1], options)
        values = head(states).detach()
        pairs = zip(rewards, values.split(list(map(len, rewards))), strict=True)
        estimates = [gae(r, v.tolist(), options.gamma, options.gae_lambda) for r, v in pairs]
        advantages = torch.tensor(list(itertools.chain(*estimates)))
        self._fit_head = functools.partial(head.fit, states, values, advantages + values)
        by_call = iter(whitened(advantages).split([len(call.response_ids) for call in calls]))
        for rollout in rollouts:
            batch.add(rollout, [next(by_call).tolist() for _ in rollout.calls])
        return batch

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        metrics = await policy_update(
            self.engine, batch, self.options, rate_factor, undoable=self.control.undoes
        )
        return metrics | {"value_loss": self._fit_head()}

    async def save(self, folder: Path) -> None:
        await super().save(folder)
        if head := self._head:
            state = {"weights": head.weights, "optimizer": head.optimizer.state_dict()["state"]}
            torch.save(state | {"format": FORMAT}, folder / _FILE)

    async def load(self, folder: Path) -> None:
        await super().load(folder)
        if (folder / _FILE).exists():
            state = torch.load(folder / _FILE, weights_only=True)
            if state["format"] != FORMAT:
                raise UsageError(f"{folder} has format {state['format']}: upgrade AGL")
            head = self._head = ValueHead(len(state["weights"]) - 1, self.options)
            head.weights.data = state["weights"].data
            moments = {"state": state["optimizer"]}
            head.optimizer.load_state_dict(head.optimizer.state_dict() | moments)
