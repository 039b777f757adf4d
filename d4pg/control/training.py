"""What process control adds to a run: the tuned PI, the budget for travel, and limits. All go through its seams."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from d4pg.acting.actors import PolicyActor
from d4pg.acting.evaluator import play
from d4pg.acting.jobs import Episode, Evaluate, Work
from d4pg.acting.monitors import Monitor, SimulatorStep
from d4pg.algorithms.builtin import algorithm
from d4pg.config.settings import DEFAULT_DISCOUNT
from d4pg.console import notice, say
from d4pg.control.pi import PiController, TunePi
from d4pg.envs.simulator import Scenario, Simulators
from d4pg.errors import Refusal, RunFailed
from d4pg.files import write_json
from d4pg.policy.network import Network
from d4pg.policy.task import Task
from d4pg.replay.statistics import Moments, Span, Statistics
from d4pg.replay.transitions import ExtraShapes, RewardTerm
from d4pg.runtime.supervisor import Finished
from d4pg.storage.folder import PI
from d4pg.storage.tables import Row
from d4pg.training.callbacks import SETTLING_UPDATES, Callback, Extension, Run
from d4pg.training.outcome import Check, History, at_the_end
from d4pg.training.plan import Plan
from d4pg.training.ranking import Ranking
from d4pg.training.resolve import applies

if TYPE_CHECKING:
    from d4pg.algorithms.d4pg import D4PGLearner

_TRAVEL_FACTOR = 2.0  # the default MAX_TRAVEL is this times a controller's travel
_MOST_TRAVEL = 2.0  # half ranges per step: from one bound to the other
_AIM = 0.8  # the share of the travel budget to aim at, so that other episodes stay within it too
_RESPONSE_TIMES_PER_HORIZON = 2.5
_SHORTEST_HORIZON = 20  # steps; a large move saturates the actuator, and so takes longer than a linear model says
_TRIAL_EPISODES = 4
_FEWEST_STEPS_BETWEEN_TRIALS = 2000
_IMITATING_UPDATES = 3 * SETTLING_UPDATES  # after a head start, by when the critic has mostly taken over
_FIRST_WEIGHT, _LOWEST_WEIGHT, _HIGHEST_WEIGHT = 0.02, 1e-4, 10.0
_OVER_BUDGET = 1.5  # training steers the travel to its budget, so a little more is no fault
_CHATTER = 0.03  # wasted travel per step, in half ranges
_LIMIT_MARGIN = 0.2  # in standard deviations of the limited signal: the penalty begins this far inside the bound
_LIMIT_SLOPE = 20.0  # standard deviations of the reward, for each standard deviation of the signal
_LIMIT_REACH = 3.0  # standard deviations of the signal, past which the penalty grows no more


class ProcessControl(Extension):
    """Tunes "pi" and finds the defaults that follow from it, and gives a run the parts that keep to its bounds."""

    pi: PiController | None = None

    def complete(self, plan: Plan) -> Plan:
        s = plan.settings
        self.pi = self.pi or _earlier_pi(plan)
        if s.CONTROLLER == "pi":
            plan = dataclasses.replace(plan, controller=self.pi)
        # D4PG charges for the travel of the policy itself. The others can only charge for that of the steps taken.
        charges_steps = s.MAX_TRAVEL is not None and not algorithm(s.ALGO).has_d4pgs_learner
        return dataclasses.replace(plan, monitors=(Travel,) if charges_steps else ())

    def probes(self, plan: Plan, task: Task) -> list[object]:
        s = plan.settings
        needs_budget = s.MAX_TRAVEL is None and applies("MAX_TRAVEL", s.ALGO) and task.actions.is_continuous.any()
        needs_pi_for_budget = needs_budget and s.CONTROLLER is None and task.tracked and s.START_FROM_PI
        if self._awaits_pi(plan) or _may_start_from_pi(plan, task) or needs_pi_for_budget:
            return [TunePi()]  # with no seed of the run, so that `evaluate --against pi` meets the same loops
        if needs_budget and s.CONTROLLER is not None:
            seeds = np.random.default_rng([s.RANDOM_SEED, 0, 2]).integers(2**31, size=s.NUM_EPS_EVAL)
            return [Evaluate((seed,)) for seed in seeds.tolist()]
        return []

    def with_results(self, plan: Plan, task: Task, probes: list[object], done: list[Finished]) -> tuple[Plan, Task]:
        s = plan.settings
        played = [episode for event in done if isinstance(event.job, Evaluate) for episode in event.result.episodes]
        travel = _mean_travel([episode for episode in played if not episode.failed])
        if any(isinstance(probe, TunePi) for probe in probes):
            result = next((event.result for event in done if isinstance(event.job, TunePi)), None)
            if pi := _accepted_pi(result, is_required=self._awaits_pi(plan)):
                say(f"Tuned pi on the simulator:\n{pi}")
                self.pi, travel = pi, pi.travel
                if _may_start_from_pi(plan, task):
                    plan = plan.with_settings(CONTROLLER="pi")
                    task = task.with_preprocessing(has_controller=True)
                if s.CONTROLLER == "pi" and s.RESIDUAL is not None:
                    task = task.with_preprocessing(pid=pi.gains)
                plan = _with_horizon_of(pi, plan, task)
        if travel and s.MAX_TRAVEL is None and applies("MAX_TRAVEL", s.ALGO):
            plan = plan.with_settings(MAX_TRAVEL=min(_MOST_TRAVEL, float(f"{_TRAVEL_FACTOR * travel:.3g}")))
            say(f"Found MAX_TRAVEL={plan.settings.MAX_TRAVEL:g}, twice the controller's")
        return plan, task

    def callbacks(self, plan: Plan) -> list[Callback]:
        callbacks: list[Callback] = [LimitPenalty()] if plan.settings.LIMITS else []
        return [*callbacks, TravelPrice(plan.settings.MAX_TRAVEL)] if plan.settings.MAX_TRAVEL else callbacks

    def ranking(self, plan: Plan) -> Ranking:
        s = plan.settings
        return Ranking(s.BEST_BY, ("violated",), {"action_change": s.MAX_TRAVEL} if s.MAX_TRAVEL else {})

    def checks(self, plan: Plan) -> dict[str, Check]:
        return {"limits_broken": _limits_broken, "chatter": lambda rows, _: _chatter(rows, plan.settings.MAX_TRAVEL)}

    def on_start(self, run: Run) -> None:
        if self.pi:
            write_json(run.folder.path / PI, self.pi.to_json() | {"in_words": str(self.pi).splitlines()})

    def state(self) -> Any:
        return self.pi and self.pi.to_json()

    def _awaits_pi(self, plan: Plan) -> bool:
        return plan.settings.CONTROLLER == "pi" and self.pi is None


def _earlier_pi(plan: Plan) -> PiController | None:
    """The tuned loops of whatever the run continues from."""
    task = plan.earlier_task
    if task and plan.checkpoint:
        with plan.checkpoint.archive.reading():
            stored = plan.checkpoint.header.callbacks.get("ProcessControl")
            return PiController.from_json(stored, task) if stored else None
    if task and task.preprocessing.pid and plan.settings.CONTROLLER == "pi":  # the policy corrects these very loops
        return PiController(task, task.preprocessing.pid, hold=task.preprocessing.action_repeat)
    return None


def _may_start_from_pi(plan: Plan, task: Task) -> bool:
    """A loop with no other head start begins as its tuned PI, which saves most of the steps on a hard one."""
    s = plan.settings
    is_loop = task.tracked and task.actions.is_continuous.all()
    return bool(is_loop and s.START_FROM_PI and not s.has_head_start and applies("CONTROLLER", s.ALGO))


def _with_horizon_of(pi: PiController, plan: Plan, task: Task) -> Plan:
    """Shortens the default horizon to suit loops that settle quickly.

    Beyond that, a return holds only the noise of later set-points and loads, which hides what one action is worth.
    The horizon stays wherever `pi` may not tell the whole story: a limited signal can be slower than any loop.
    """
    s = plan.settings
    is_chosen = plan.start or "DISCOUNT_RATE" in plan.given or s.discount != DEFAULT_DISCOUNT
    is_ours_to_find = s.START_FROM_PI and algorithm(s.ALGO).has_d4pgs_learner and not is_chosen
    is_understood = not (pi.warnings or s.LIMITS) and len(set(pi.gains.signals)) == len(task.tracked)
    horizon = max(_SHORTEST_HORIZON, _RESPONSE_TIMES_PER_HORIZON * pi.response_time)
    discount = round(1 - 1 / horizon, 3)
    if not (is_ours_to_find and is_understood and discount < s.discount):
        return plan
    say(f"Found DISCOUNT_RATE={discount:g}, since pi answers a step within about {pi.response_time:.0f} steps")
    return dataclasses.replace(plan.with_settings(DISCOUNT_RATE=discount), fitted=plan.fitted | {"DISCOUNT_RATE"})


def _accepted_pi(result: PiController | Refusal | None, is_required: bool) -> PiController | None:
    """A run that did not ask for the loops goes on without them."""
    if isinstance(result, PiController):
        return result
    failure = result or RunFailed('The simulator kept failing while "pi" was tuned.')
    if is_required:
        raise failure
    notice(f"No PI could be tuned to start from, or to set the default of MAX_TRAVEL. {failure}")
    return None


def _mean_travel(episodes: list[Episode]) -> float | None:
    changes = [episode.action_change for episode in episodes if episode.action_change is not None]
    return float(np.mean(changes)) if changes else None


class Travel(Monitor):
    """The extra "travel": the mean change of the applied action since the step before, in half ranges."""

    def __init__(self, simulators: Simulators) -> None:
        super().__init__(simulators)
        self._last_applied = np.zeros((simulators.count, simulators.actions.size), np.float32)
        self._has_acted = np.zeros(simulators.count, bool)

    @staticmethod
    def extra_shapes(task: Task) -> ExtraShapes:
        return {"travel": ()}

    def begin(self, indices: list[int]) -> None:
        self._has_acted[indices] = False

    def measure(self, step: SimulatorStep) -> None:
        if step.begins_policy_step:
            applied = step.applied.clip(-1, 1)
            changes = self.simulators.actions.by_head(
                lambda head, *pair: head.changes(*pair), self._last_applied, applied
            )
            step.extras["travel"] = changes.mean(-1) * self._has_acted
            self._last_applied = applied
            self._has_acted[step.indices] = True


@dataclass
class TravelCharge(RewardTerm):
    """The price of travel, as a reward term.

    Attributes:
        weight: What a step that uses the whole `budget` is charged, in standard deviations of the reward.
    """

    budget: float
    weight: float = _FIRST_WEIGHT

    def price(self, reward_unit: float) -> float:
        """The charge for each half range of travel, in the reward's units."""
        return self.weight * reward_unit / self.budget

    def __call__(self, steps: Any, valid: np.ndarray, reward_unit: float) -> np.ndarray:
        # Measured from its mean, travel leaves the values at the size for which the critic is scaled, however much
        # exploration travels, and gives a policy no reason to end its episodes early.
        mean = steps["travel"][valid].sum() / max(1, int(valid.sum()))
        return -self.price(reward_unit) * (steps["travel"] - mean) * valid


@dataclass(frozen=True)
class TravelTrial:
    """A job for the evaluator: noise-free episodes, since exploration travels more than the policy does."""

    seeds: tuple[int, ...]

    def run(self, simulators: Simulators, network: Network | None) -> Work:
        assert network is not None
        return (yield from play(simulators, PolicyActor(network), [Scenario(seed) for seed in self.seeds]))


class TravelPrice(Callback):
    """Meets MAX_TRAVEL: the price of travel rises while the policy moves too much, and falls while it has room."""

    def __init__(self, budget: float) -> None:
        self.charge = TravelCharge(budget)
        self._steps_between_trials = _FEWEST_STEPS_BETWEEN_TRIALS
        self._awaits_trial = False

    def on_start(self, run: Run) -> None:
        self._last_trial = run.env_steps
        self._has_hand_over = False
        if not algorithm(run.settings.ALGO).has_d4pgs_learner:
            run.learner.reward_terms.append(self.charge)
            return
        from d4pg.control.travel_terms import add_travel_terms  # which needs TensorFlow

        add_travel_terms(cast("D4PGLearner", run.learner), self.charge.price)
        self._has_hand_over = run.settings.has_head_start

    def on_update(self, run: Run) -> None:
        if not self._awaits_trial and run.env_steps >= self._last_trial + self._steps_between_trials:
            self._last_trial = run.env_steps
            self._awaits_trial = True
            rng = np.random.default_rng([run.settings.RANDOM_SEED, run.env_steps, 3])
            trial = TravelTrial(tuple(rng.integers(2**24, 2**31, _TRIAL_EPISODES).tolist()))
            run.trial(trial, lambda episodes: self.adjust(episodes or [], run.updates))

    def adjust(self, episodes: list[Episode], updates: int) -> None:
        """Integral control of the weight's logarithm, with a step of at most a factor of 2."""
        self._awaits_trial = False
        # Trials take at most half as many steps as training does.
        self._steps_between_trials = max(_FEWEST_STEPS_BETWEEN_TRIALS, 2 * sum(episode.steps for episode in episodes))
        if (travel := _mean_travel(episodes)) is not None:
            # Anti-windup: an actor that is still imitating takes no notice of the price, so its calm says nothing.
            is_imitating = self._has_hand_over and updates < _IMITATING_UPDATES
            factor = np.clip(travel / (_AIM * self.charge.budget), 1 if is_imitating else 0.5, 2)
            self.charge.weight = float(np.clip(self.charge.weight * factor, _LOWEST_WEIGHT, _HIGHEST_WEIGHT))

    def state(self) -> float:
        return self.charge.weight

    def restore(self, state: float) -> None:
        self.charge.weight = state


class LimitPenalty(RewardTerm, Callback):
    """A penalty on each step that comes near a bound of LIMITS, or passes it.

    The replay keeps each step's raw excess, and the penalty is taken as it is drawn, on the scales of the moment.
    """

    def __init__(self) -> None:
        self._excess = Moments()  # of each limited signal

    def on_start(self, run: Run) -> None:
        run.learner.reward_terms.append(self)

    def observe(self, rows: np.ndarray) -> None:
        excess = rows["excess"][:, 0]
        self._excess += Moments.of(excess[np.isfinite(excess).all(1)])

    def __call__(self, steps: Any, valid: np.ndarray, reward_unit: float) -> np.ndarray:
        """An excess of -inf stands for unknown."""
        per_unit = self._excess.inverse_deviation()
        deviations = steps["excess"] * np.where(per_unit > 0, per_unit, 1).astype(np.float32)
        return -_LIMIT_SLOPE * reward_unit * np.clip(deviations + _LIMIT_MARGIN, 0, _LIMIT_REACH).sum(-1) * valid

    def widen(self, statistics: Statistics, discount: float) -> Statistics:
        worst = _LIMIT_SLOPE * _LIMIT_REACH * statistics.reward_unit()
        rewards, returns = statistics.reward_span, statistics.return_span
        return dataclasses.replace(
            statistics,
            reward_span=Span(rewards.lowest - worst, rewards.highest),
            return_span=Span(returns.lowest - worst / max(1 - discount, 0.01), returns.highest),
        )

    def state(self) -> list:
        return self._excess.to_json()

    def restore(self, state: list) -> None:
        self._excess = Moments.from_json(state)


def _limits_broken(rows: list[Row], history: History) -> str | None:
    if not (share := history.best_row.get("violated")):
        return None
    return (
        f"Even the best policy breaks a limit in {share:.0%} of episodes. Train for longer, and check "
        "that the policy sees the limited signal and that the limit can be kept from every start."
    )


def _chatter(rows: list[Row], budget: float | None) -> str | None:
    """A budget says how much travel is wanted. Without one, only travel that goes nowhere counts."""
    travel = at_the_end(rows, "action_change")
    if budget and travel > _OVER_BUDGET * budget:
        return (
            f"The last policy moves its actuators {travel:.3g} half ranges a step, {travel / budget:.1f} times the "
            "budget (MAX_TRAVEL). Use best.npz, train for longer, or set MAX_ACTION_CHANGE."
        )
    if not budget and (wasted := at_the_end(rows, "chatter")) > _CHATTER:
        return (
            f"An actuator moves back and forth by {wasted:.2g} half ranges a step, far more than the task needs. "
            "Set MAX_TRAVEL or MAX_ACTION_CHANGE, or for a loop with a set-point, TRACKING."
        )
    return None
