"""Soft actor-critic on Pendulum, laid out as CleanRL does it, with a share of the rewards stored as NaN.

One LoopWatch guards the three optimizers. The temperature is a bare tensor, and the target networks are outside the
model. It needs gymnasium.
"""

import argparse
import copy
import math
from functools import partial

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch import LoopWatch

GAMMA, TAU, LR, BATCH, RANDOM_STEPS, TORQUE = 0.98, 0.02, 3e-3, 128, 400, 2.0


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(3, 2)

    def forward(self, observation):
        """A drawn action, its log-probability, and the most likely action."""
        mean, spread = self.net(observation).chunk(2, -1)
        normal = torch.distributions.Normal(mean, (3.5 * spread.tanh() - 1.5).exp())
        drawn = normal.rsample()
        log_prob = normal.log_prob(drawn) - (TORQUE * (1 - drawn.tanh().square()) + 1e-6).log()
        return TORQUE * drawn.tanh(), log_prob.sum(-1), TORQUE * mean.tanh()


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(4, 1), mlp(4, 1)

    def forward(self, observation, action):
        both = torch.cat([observation, action], -1)
        return self.first(both).squeeze(-1), self.second(both).squeeze(-1)


def bare_step(loss_fn, batch, optimizer):
    result = loss_fn(batch)
    optimizer.zero_grad()
    (result[0] if isinstance(result, tuple) else result).backward()
    optimizer.step()
    return result


def train(steps, nan_share, *, is_watched, seed=0):
    """Returns the actor, and the watch."""
    torch.manual_seed(seed)
    actor, critics, log_alpha = Actor(), Critics(), torch.zeros(1, requires_grad=True)
    targets = copy.deepcopy(critics).requires_grad_(False)
    optimizers = [torch.optim.Adam(own, LR) for own in (critics.parameters(), actor.parameters(), [log_alpha])]
    model = nn.ModuleDict({"actor": actor, "critics": critics})
    watch = LoopWatch(model, optimizers, also_restore=[targets]) if is_watched else None
    step = watch.step if watch else bare_step

    def critic_loss(batch):
        with torch.no_grad():
            action, log_prob, _ = actor(batch["next"])
            value = torch.minimum(*targets(batch["next"], action)) - log_alpha.exp() * log_prob
            target = batch["reward"] + GAMMA * value
        return sum(F.mse_loss(q, target) for q in critics(batch["observation"], batch["action"]))

    def actor_loss(observation):
        action, log_prob, _ = actor(observation)
        return (log_alpha.detach().exp() * log_prob - torch.minimum(*critics(observation, action))).mean(), log_prob

    def alpha_loss(log_prob):
        return -(log_alpha.exp() * (log_prob - 1)).mean()

    shapes = {"observation": (3,), "action": (1,), "reward": (), "next": (3,)}
    buffer = {name: torch.zeros(steps, *shape) for name, shape in shapes.items()}
    is_nan = torch.rand(steps, generator=torch.Generator().manual_seed(seed)) < nan_share
    environment, as_tensor = gymnasium.make("Pendulum-v1"), partial(torch.tensor, dtype=torch.float32)
    observation = as_tensor(environment.reset(seed=seed)[0])
    for at in range(steps):
        with torch.no_grad():
            action = actor(observation)[0] if at >= RANDOM_STEPS else TORQUE * (2 * torch.rand(1) - 1)
        following, reward, _, is_over, _ = environment.step(action.numpy())
        stored = observation, action, math.nan if is_nan[at] else float(reward), as_tensor(following)
        for name, value in zip(buffer, stored, strict=True):
            buffer[name][at] = value
        observation = as_tensor(environment.reset()[0] if is_over else following)
        if at < RANDOM_STEPS:
            continue
        rows = torch.randint(at + 1, (BATCH,))
        batch = {name: values[rows] for name, values in buffer.items()}
        step(critic_loss, batch, optimizer=optimizers[0])
        if at % 2:
            _, log_prob = step(actor_loss, batch["observation"], optimizer=optimizers[1])
            step(alpha_loss, log_prob.detach(), optimizer=optimizers[2])
        with torch.no_grad():
            for target, param in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(param, TAU)
    if watch:
        watch.close()
    return actor, watch


@torch.no_grad()
def mean_return(actor, episodes=10):
    """A random policy gets about -1,200."""
    environment, total = gymnasium.make("Pendulum-v1"), 0.0
    for episode in range(episodes):
        observation, is_over = environment.reset(seed=1000 + episode)[0], False
        while not is_over:
            observation, reward, _, is_over, _ = environment.step(actor(torch.from_numpy(observation))[2].numpy())
            total += float(reward)
    return total / episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, share, is_watched in (("clean, bare", 0, False), ("1% NaN rewards, LoopWatch", 0.01, True)):
        actor, watch = train(options.steps, share, is_watched=is_watched, seed=options.seed)
        print(f"{name:28}{mean_return(actor):8.0f}  {watch.summary.status if watch else ''}", flush=True)
