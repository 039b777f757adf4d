"""`d4pg check`: what an environment is, and what is wrong with it."""

import functools
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d4pg.acting.episodes import Player
from d4pg.algorithms import refuse_unfit_actions, taking
from d4pg.config.resolve import check_values, resolve
from d4pg.config.settings import Settings
from d4pg.envs.naming import canonical_name
from d4pg.envs.simulator import UNDECLARED_LIMIT
from d4pg.envs.source import EnvSource
from d4pg.envs.spaces import in_words
from d4pg.envs.task import Controls, Task
from d4pg.errors import Refusal, RunFailed
from d4pg.records import SET_UP_SECONDS, Episode, Work
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Supervisor

_TRIAL_STEPS, _TRIAL_SECONDS = 5000, 3.0
_REPLAYED_STEPS = 10
_SLOW = 200  # steps per second


@dataclass
class Findings:
    facts: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(given: dict[str, Any]) -> None:
    """Prints a report, and then refuses if there is a problem."""
    given = check_values(Settings, given)
    name = canonical_name(given.get("ENV"))
    settings = resolve(given, name, stock=False)
    source = EnvSource.pack(name, settings.ENV, settings.ENV_KWARGS)
    task, findings = _in_a_worker(source, settings, None)
    try:
        findings.facts["Rendering"] = _in_a_worker(source, settings, "rgb_array")
    except (Refusal, RunFailed) as error:
        findings.facts["Rendering"] = "none"
        findings.advice.append(f"Training needs no rendering, but play cannot record without it. {error}")
    try:
        refuse_unfit_actions(settings.ALGO, task)
    except Refusal as refusal:
        findings.problems.append(str(refusal))
    for label, text in {"Environment": name, **findings.facts}.items():
        print(f"{label:<14}{text}")
    for text in findings.advice:
        print(f"\nAdvice: {text}")
    if findings.problems:
        raise Refusal("\n".join(findings.problems))
    print(f"\nReady to train with {settings.ALGO}.")


def _in_a_worker(source: EnvSource, settings: Settings, render_mode: str | None) -> Any:
    """A process of its own for each instance, in case the simulator allows only one, or hangs."""
    recipe = functools.partial(_Inspector, source, Controls.of(settings))
    recipes: dict[str, Any] = {"the simulator": lambda replacements: recipe}
    with Supervisor(ProcessLauncher(), recipes, settings.AGENT_TIMEOUT, most_strikes=1) as supervisor:
        return (supervisor.ask(render_mode, [list(recipes)]) or [])[0]


class _Inspector:
    def __init__(self, source: EnvSource, controls: Controls) -> None:
        self._source, self._controls = source, controls
        self._findings, self._warnings = Findings(), list[str]()
        self._player: Player | None = None

    def run(self, render_mode: str | None, shared: None) -> Work:
        yield SET_UP_SECONDS
        simulator = self._source.make(self._controls, render_mode=render_mode)
        self._player = player = Player(simulator, "The trial", self._warnings)
        if render_mode:
            yield from player.reset(0)
            if (picture := simulator.env.picture()) is None:
                raise Refusal('Make render() return an RGB array when the environment has render_mode="rgb_array".')
            return f"{picture.shape[1]}x{picture.shape[0]} at {simulator.env.fps:g} frames per second"
        self._describe(simulator.task)
        yield from self._try_random_actions(player)
        yield from self._try_seeding(player)
        return simulator.task, self._findings

    def close(self) -> None:
        if self._player:
            self._player.simulator.env.close()

    def _describe(self, task: Task) -> None:
        observer = task.observer()
        seen_as = f"an image of {observer.shape}" if observer.is_image else f"{observer.shape[0]} features"
        self._findings.facts |= {
            "Observations": f"{in_words(task.observation_space)}, seen as {seen_as}",
            "Actions": f"{in_words(task.action_space)}, for {', '.join(taking(task))}",
        }

    def _try_random_actions(self, player: Player) -> Work:
        actions, rng = player.simulator.task.actions(), np.random.default_rng(0)
        rewards, episodes, varies = [], [], np.False_
        first = yield from player.reset(0)
        started = time.perf_counter()
        try:
            for action in actions.to_simulator(actions.random(_TRIAL_STEPS, rng)):
                if step := player.step(action):
                    rewards.append(step.reward)
                    varies = varies | (step.observation != first)
                if player.episode.ending:
                    episodes.append(player.episode)
                    yield from player.reset(None)
                yield None
                if time.perf_counter() - started > _TRIAL_SECONDS:
                    break
        except FloatingPointError:  # it gave nothing else
            player.episode = Episode()
        speed = len(rewards) / (time.perf_counter() - started)
        self._judge(player, speed, rewards, episodes, bool(np.any(varies)))

    def _judge(self, player: Player, speed: float, rewards: list[float], episodes: list[Episode], varies: bool) -> None:
        facts, advice = self._findings.facts, self._findings.advice
        facts["Speed"] = f"{speed:,.0f} steps per second, over {len(rewards):,} random steps"
        facts["Rewards"] = f"from {min(rewards):.4g} to {max(rewards):.4g}" if rewards else "none"
        ended = sum(episode.ending == "terminated" for episode in episodes)
        lengths = f" of {np.mean([episode.steps for episode in episodes]):,.0f} steps on average" if episodes else ""
        facts["Episodes"] = f"{len(episodes)}{lengths}; {ended} terminated, {len(episodes) - ended} were cut"
        if self._warnings:
            self._findings.problems.append(
                f"{self._warnings[0]} Training goes on past a few of these, but learns nothing from them: "
                "look for a division by zero or an unstable integration."
            )
        if speed < _SLOW:
            advice.append("The simulator is slow. Set ENV_STEPS_PER_UPDATE=1 or less, and raise NUM_AGENTS.")
        if len(set(rewards)) == 1 and not ended:
            advice.append("The reward never changed. If random actions never earn one, add a term that shows progress.")
        if not varies:
            advice.append("The observation never changed. Check that step() returns the new state.")
        if not episodes and not (player.simulator.env.limit or self._controls.max_episode_steps):
            advice.append(f"No episode ended. Each is cut at {UNDECLARED_LIMIT:,} steps unless you set MAX_EP_LENGTH.")

    def _try_seeding(self, player: Player) -> Work:
        actions, traces = player.simulator.task.actions(), []
        for seed in (1, 1, 2) if not self._warnings else ():
            trace: list[Any] = [(yield from player.reset(seed)).tobytes()]
            for action in actions.to_simulator(actions.random(_REPLAYED_STEPS, np.random.default_rng(0))):
                if not player.episode.ending and (step := player.step(action)):
                    trace.append((step.observation.tobytes(), step.reward))
                yield None
            traces.append(trace)
        if not traces:
            return
        if traces[0] != traces[1]:
            self._findings.facts["Seeding"] = "the same seed gives different episodes"
            self._findings.advice.append(
                "Runs and scores cannot be repeated. In reset(), call super().reset(seed=seed), draw all "
                "randomness from self.np_random, and clear whatever the last episode left."
            )
        elif traces[0] == traces[2]:
            self._findings.facts["Seeding"] = "repeatable, but different seeds give the same episode"
            self._findings.advice.append("Vary the starting state in reset(), or the policy will learn just the one.")
        else:
            self._findings.facts["Seeding"] = "repeatable, and different seeds give different episodes"
