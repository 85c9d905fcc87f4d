"""GRPO, with one rule broken in each subclass by what it is told of its run."""

import dataclasses

from agl_algorithm_rl._grpo import GRPO


class Misled(GRPO):
    async def train(self, run):
        self.mislead(run)
        await super().train(run)


def with_rewards(run, change):
    collect = run.collect

    def altered(each):
        reward = change(each.rollout.reward)
        rollout = dataclasses.replace(
            each.rollout, reward=reward, reason=None, stored_earnings=None
        )
        triplets = [dataclasses.replace(triplet, reward=reward) for triplet in each.triplets]
        return dataclasses.replace(each, rollout=rollout, triplets=triplets)

    async def collect_altered(*args, **options):
        return [list(map(altered, group)) for group in await collect(*args, **options)]

    run.collect = collect_altered


class Steps(Misled):
    seen = "expected 3, got 2"

    def mislead(self, run):
        run.steps -= 1


class Accounting(Misled):
    seen = "neither trained on nor dropped"

    def mislead(self, run):
        account = run.account
        run.account = lambda step, verdicts, _: account(step, dict(list(verdicts.items())[1:]))


class Failures(Misled):
    seen = "has no reward"

    def mislead(self, run):
        with_rewards(run, lambda reward: reward or 0.0)


class Crashes(Misled):
    seen = "and theirs"

    def mislead(self, run):
        with_rewards(run, lambda reward: 0.5 if reward is None else reward)


class Validation(Misled):
    seen = "trained on a validation task"

    def mislead(self, run):
        run.train_tasks = run.train_tasks + run.val_tasks


class AgentMatch(Misled):
    seen = "bystander"

    def mislead(self, run):
        run.selects = lambda triplet: True


class Learning(Misled):
    seen = "went from 0.25 to 0."

    def mislead(self, run):
        with_rewards(run, lambda reward: -reward)


class Returns(Misled):
    seen = "went from 0.25 to 0."

    def mislead(self, run):
        collect = run.collect

        def altered(each):
            triplets = [dataclasses.replace(t, step_reward=-t.step_reward) for t in each.triplets]
            return dataclasses.replace(each, triplets=triplets)

        async def collect_altered(*args, **options):
            return [list(map(altered, group)) for group in await collect(*args, **options)]

        run.collect = collect_altered


class Resuming(Misled):
    seen = "the weights differ"

    def mislead(self, run):
        run.engine.learner.load = lambda folder: run.engine.start()
