"""`d4pg check`: tries a simulator in a worker, and says what it is and what is wrong with it."""

import functools
import itertools
import time
from dataclasses import dataclass, field

import numpy as np

from d4pg.acting.actors import ChoosingActor, RandomActor
from d4pg.acting.evaluator import play, take_warnings
from d4pg.acting.hindsight import obstacle
from d4pg.acting.jobs import Description, Episode, Work
from d4pg.acting.randomise import checked_ranges, notice_whole_numbers
from d4pg.acting.runner import Runner, Step
from d4pg.algorithms.builtin import algorithm, taking
from d4pg.config.fields import Ranges
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.envs.naming import canonical_name
from d4pg.envs.simulator import SET_UP_SECONDS, UNDECLARED_LIMIT, Progress, Scenario, Simulators
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json
from d4pg.policy.actions import Actions, Continuous
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.replay.demonstrations import read_demonstrations
from d4pg.runtime.supervisor import local_workers
from d4pg.training.preparation import notice_longer_limit, refuse_unfit_settings
from d4pg.training.resolve import resolve

_TRIAL_STEPS = 5000
_TRIAL_SECONDS = 3.0
_REPLAYED_STEPS = 10
# An action is called idle after this many steps with other values, in episodes of at most a third as many.
_PROBED_STEPS = 300
_PROBE_SECONDS = 5.0
_SLOW = 200  # steps per second
_SUSPICIOUS_BOUND = 1e6


@dataclass
class Notes:
    facts: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # that would stop or spoil training


@dataclass
class _Trial:
    """What random actions brought."""

    rewards: list[float] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    observation_varies: bool = False
    steps_per_second: float = 0.0


class Inspector:
    """Its job is a render mode: None to try the simulator, or "rgb_array" to try only its rendering."""

    def __init__(self, source: EnvSource, preprocessing: Preprocessing, randomise: Ranges | None = None) -> None:
        self._source = source
        self._preprocessing = preprocessing
        self._randomise = randomise
        self._notes = Notes()
        self._simulators: Simulators | None = None

    def run(self, render_mode: str | None, shared: None) -> Work:
        """Returns a Description and the Notes."""
        yield SET_UP_SECONDS
        simulators = self._simulators = self._source.make(self._preprocessing, render_mode=render_mode)
        simulators.report_misfit = self._notes.advice.append
        if render_mode:
            yield from simulators.start({0: Scenario(0)})
            self._note_rendering(simulators)
        else:
            trial = yield from _try_random_actions(simulators)
            self._note_spaces(simulators.task)
            self._note_trial(simulators, trial)
            self._advise_on_endings(simulators, trial)
            if not self._notes.problems and (yield from self._try_seeding(simulators)):
                yield from self._try_each_action(simulators)
            yield from self._try_randomising(simulators)
        return Description(simulators.task, simulators.envs[0].limit), self._notes

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()

    def _note_rendering(self, simulators: Simulators) -> None:
        env = simulators.envs[0]
        self._notes.facts["Rendering"] = (
            'none under render_mode="rgb_array", so play will draw the signals'
            if (picture := env.picture()) is None
            else f"{picture.shape[1]}x{picture.shape[0]} at {env.fps:g} frames per second"
        )

    def _note_spaces(self, task: Task) -> None:
        facts = self._notes.facts
        facts["Observations"] = f"{task.observation_space}, seen as {task.observer}"
        masks = ", with masks" if task.masked else ""
        facts["Actions"] = f"{task.action_space}{masks}, for {', '.join(taking(task))}"
        if task.vector_size:
            facts["Vector"] = f"{task.vector_size:,} environments; what follows is of the first"
        if task.has_goals:
            reason = obstacle(task)
            facts["Goals"] = f"no hindsight replay, since {reason}" if reason else "fit for hindsight replay"
        heads = [head for _, head in task.actions.heads if isinstance(head, Continuous)]
        if (widest := max([0, *(head.half_range.max() for head in heads)])) >= _SUSPICIOUS_BOUND:
            self._notes.advice.append(
                f"The action bounds reach {widest:g}. If that stands for no limit, give the actuators' real limits: "
                "the policy's output and its noise are scaled to the bounds."
            )

    def _note_trial(self, simulators: Simulators, trial: _Trial) -> None:
        facts, advice = self._notes.facts, self._notes.advice
        rewards, episodes = trial.rewards, trial.episodes
        facts["Speed"] = f"{trial.steps_per_second:,.0f} steps per second, over {len(rewards):,} random steps"
        facts["Rewards"] = f"from {min(rewards):.4g} to {max(rewards):.4g}" if rewards else "none"
        terminated = sum(episode.ending == "terminated" for episode in episodes)
        lengths = f" of {np.mean([episode.steps for episode in episodes]):,.0f} steps on average" if episodes else ""
        facts["Episodes"] = f"{len(episodes)}{lengths}; {terminated} terminated, {len(episodes) - terminated} were cut"
        if warnings := take_warnings(simulators, "The trial"):
            self._notes.problems.append(
                f"{warnings[0]} Training goes on past a few of these, but learns nothing from them: "
                "look for a division by zero or an unstable integration."
            )
        if trial.steps_per_second < _SLOW:
            advice.append("The simulator is slow. Training fits itself to that; more cores and NUM_AGENTS help most.")
        if len(set(rewards)) == 1 and not terminated and not simulators.task.has_goals:
            advice.append("The reward never changed. If random actions never earn one, add a term that shows progress.")
        if not trial.observation_varies:
            advice.append("The observation never changed. Check that step() returns the new state.")

    def _advise_on_endings(self, simulators: Simulators, trial: _Trial) -> None:
        advice, episodes = self._notes.advice, trial.episodes
        if not episodes and not (simulators.envs[0].limit or self._preprocessing.max_episode_steps):
            advice.append(f"No episode ended. Each is cut at {UNDECLARED_LIMIT:,} steps unless you set MAX_EP_LENGTH.")
        longest = max([0, *(episode.steps for episode in episodes)])
        terminated = [episode for episode in episodes if episode.ending == "terminated"]
        at_longest = sum(episode.steps == longest for episode in terminated)
        if longest > 1 and at_longest >= max(2, len(episodes) / 4):
            advice.append(
                f"Episodes terminate after exactly {longest:,} steps. If that is a time limit, return it as truncated "
                "and not as terminated, or the critic sees a future that ends for no reason."
            )
            terminated = [episode for episode in terminated if episode.steps < longest]
        ends_early = any(not episode.info.get("is_success") for episode in terminated)
        if ends_early and max(trial.rewards) <= 0 > min(trial.rewards):
            advice.append(
                "Every reward is a cost, and episodes can terminate, so ending early can pay. Unless ending is the "
                "goal, charge more for it than the rest of an episode would cost, or add a constant to each reward."
            )

    def _try_seeding(self, simulators: Simulators) -> Progress[bool]:
        """Returns whether episodes can be repeated."""
        played = []
        for seed in (1, 1, 2):
            choose = RandomActor(np.random.default_rng(0))
            played.append((yield from _replay(simulators, choose, seed, _REPLAYED_STEPS)))
        if played[0] != played[1]:
            self._notes.facts["Seeding"] = "the same seed gives different episodes"
            self._notes.advice.append(
                "Runs and scores cannot be repeated, nor the discount found. In reset(), call "
                "super().reset(seed=seed), draw all randomness from self.np_random, and clear what is left."
            )
        elif played[0] == played[2]:
            self._notes.facts["Seeding"] = "repeatable, but different seeds give the same episode"
            self._notes.advice.append("Vary the starting state in reset(), or the policy will learn just the one.")
        else:
            self._notes.facts["Seeding"] = "repeatable, and different seeds give different episodes"
        return played[0] == played[1]

    def _try_each_action(self, simulators: Simulators) -> Progress[None]:
        actions = simulators.actions
        deadline = time.perf_counter() + _PROBE_SECONDS
        idle = []
        # The network's columns for each of the action's numbers.
        groups = [np.arange(group.start, group.stop) for group in actions.choices]
        groups += [np.array([column]) for column in np.flatnonzero(actions.is_continuous)]
        for number, columns in enumerate(sorted(groups, key=min)):
            if (yield from _is_idle(simulators, columns, deadline)):
                idle.append(f"action_{number}")
        if idle:
            self._notes.advice.append(
                f"{', '.join(idle)} had no effect on observations or rewards within {_PROBED_STEPS // 3} steps. "
                "Check that step() uses it, or remove it."
            )

    def _try_randomising(self, simulators: Simulators) -> Progress[None]:
        """Takes a step with every range at its lowest value, and one with every range at its highest."""
        if ranges := checked_ranges(self._randomise, self._source, simulators):
            notice_whole_numbers(ranges)
            corners = [Scenario(0, {name: bounds[end] for name, bounds in ranges.items()}) for end in (0, 1)]
            yield from play(simulators, RandomActor(np.random.default_rng(0)), corners, most_steps=1)
            self._notes.facts["Randomised"] = ", ".join(f"{name} {a:g} to {b:g}" for name, (a, b) in ranges.items())


def _try_random_actions(simulators: Simulators) -> Progress[_Trial]:
    seeds = iter([0])
    runner = Runner(simulators, RandomActor(np.random.default_rng(0)), lambda index: Scenario(next(seeds, None)))
    trial = _Trial()
    started = time.perf_counter()
    first = None
    for _ in range(_TRIAL_STEPS):
        step = yield from runner.step()
        trial.episodes += step.episodes.values()
        if step.valid[0]:
            trial.rewards.append(float(step.rewards[0]))
            first = first or _sensed(simulators, step.observations)
            trial.observation_varies = trial.observation_varies or _sensed(simulators, step.next_observations) != first
        if time.perf_counter() - started > _TRIAL_SECONDS:
            break
    trial.steps_per_second = len(trial.rewards) * max(1, simulators.task.vector_size) / (time.perf_counter() - started)
    return trial


def _is_idle(simulators: Simulators, columns: np.ndarray, deadline: float) -> Progress[bool]:
    """Whether the action's `columns` have no effect, judged by pairs of episodes that differ only in them."""
    changed_steps = 0
    for seed in itertools.count(1):
        if changed_steps >= _PROBED_STEPS or seed > _PROBED_STEPS or time.perf_counter() > deadline:
            break
        plain, changed = _RandomChoices(simulators.actions, seed), _RandomChoices(simulators.actions, seed, columns)
        expected = yield from _replay(simulators, ChoosingActor(plain), seed, _PROBED_STEPS // 3)
        if expected != (yield from _replay(simulators, ChoosingActor(changed), seed, _PROBED_STEPS // 3)):
            return False
        changed_steps += changed.changed_steps
    return changed_steps >= _PROBED_STEPS // 3


class _RandomChoices:
    """Random actions that follow a seed, except that `changed` columns get another allowed value if there is one."""

    def __init__(self, actions: Actions, seed: int, changed: np.ndarray | None = None) -> None:
        self._actions, self._changed = actions, changed
        self._rng, self._other_rng = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
        self.changed_steps = 0

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        actions = self._actions
        usual = actions.random(observations, self._rng)
        if self._changed is None:
            return usual
        other_choices = actions.best_allowed(self._other_rng.random(usual.shape) - usual, actions.allowed(observations))
        others = np.where(actions.is_continuous, usual - np.sign(usual), other_choices)  # half of the range away
        chosen = usual.copy()
        chosen[:, self._changed] = others[:, self._changed]
        self.changed_steps += bool((actions.to_numbers(chosen) != actions.to_numbers(usual)).any())
        return chosen


def _replay(simulators: Simulators, actor: ChoosingActor | RandomActor, seed: int, steps: int) -> Progress[list[tuple]]:
    """The observations and rewards at each step of an episode."""
    record = []

    def watch(step: Step) -> None:
        shown = (_sensed(simulators, step.observations), _sensed(simulators, step.next_observations))
        record.append((shown, float(step.rewards[0]), [episode.ending for episode in step.episodes.values()]))

    yield from play(simulators, actor, [Scenario(seed)], most_steps=steps, watch=watch)
    return record


def _sensed(simulators: Simulators, observations: np.ndarray) -> bytes:
    """What came from the simulator, without what the control law adds."""
    return b"".join(observations[name].tobytes() for name in simulators.task.observer.encoders)


def check(given: Json) -> None:
    """Prints a report, and then refuses if there is a problem."""
    given = check_values(Settings, given)
    name = canonical_name(given.get("ENV"))
    settings = resolve(given, name, stock=False)
    source = EnvSource.pack(name, settings.ENV, settings.ENV_KWARGS, settings.CONTROLLER)
    found, notes = _in_a_worker(source, settings, None)
    try:
        notes.facts |= _in_a_worker(source, settings, "rgb_array")[1].facts
    except RunFailed as error:
        notes.facts["Rendering"] = "fails"
        notes.advice.append(f"Training needs no rendering, but play's video does. With it, {error}")
    try:
        refuse_unfit_settings(settings, found.task)
        notice_longer_limit(settings, found)
        if settings.DEMONSTRATIONS:
            log = read_demonstrations(settings, found.task)
            notes.facts["Logs"] = (
                f"{log.valid.sum():,} steps, with a mean reward of {log.rewards[log.valid].mean():.6g}"
            )
    except Refusal as refusal:
        notes.problems.append(str(refusal))
    for label, text in {"Environment": name, **notes.facts}.items():
        print(f"{label:<14}{text}")
    for text in notes.advice:
        print(f"\nAdvice: {text}")
    if notes.problems:
        raise Refusal("\n".join(notes.problems))
    print(f"\nReady to train with {algorithm(settings.ALGO).name}.")


def _in_a_worker(source: EnvSource, settings: Settings, render_mode: str | None) -> tuple[Description, Notes]:
    """A process of its own for each instance, in case the simulator allows only one, or hangs."""
    inspector = functools.partial(Inspector, source, Preprocessing.of(settings), settings.RANDOMISE)
    with local_workers({"the simulator": inspector}, settings.AGENT_TIMEOUT, most_faults=1) as workers:
        return workers.run_jobs([render_mode])[0]
