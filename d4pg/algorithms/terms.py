"""D4PG's networks as a term of a loss sees them, and our own terms, which are written as a user's are.

A term is a function of (batch, networks). One that needs more than the batch holds also has a method
`extras(sample, learner)`, whose named arrays arrive in `batch.extras`. One that sets `shares_passes` reuses
the passes that the update has made already, which is quicker, but hides them from a gradient tape of its own.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from d4pg.algorithms import losses
from d4pg.algorithms.algorithm import dense_sizes
from d4pg.algorithms.critics import Critic
from d4pg.algorithms.off_policy import Batch, Sample
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.networks.builder import Block, Builder, Tensors, normalise
from d4pg.networks.heads import DifferentiableActionMap, Heads
from d4pg.policy.task import Task

if TYPE_CHECKING:
    from d4pg.algorithms.d4pg import D4PGLearner

PAIRED_EVERY = 4  # one row in this many brings the observation after its first step, to show the change of action
_USUAL_SMOOTHNESS = 4.0
_SMOOTHNESS_RAMP_UPDATES = 6000  # at full weight from the start, it would keep a policy from finding what pays
_LEAST_CLONED_SHARE = 0.1  # of a batch; with fewer targets, the cloning loss fades and their weights stop growing

Term = Callable[[Batch, "Networks"], tf.Tensor]


class ActorCritics:
    """The trunk that encodes observations, the actor and the critics. The learner has an online and a target copy."""

    def __init__(self, settings: Settings, task: Task, critic_outputs: int, rng: np.random.Generator) -> None:
        s, observer = settings, task.observer
        self.task = task
        build = Builder(rng, s.FINAL_LAYER_INIT, orthogonal=False)
        bodies = s.ACTOR_NETWORK, s.CRITIC_NETWORK
        actor_body, critic_body = (dense_sizes(s, task) if body is None else body for body in bodies)
        self.trunk = build.trunk(observer, "tanh", "layer")
        self.actor = build.actor(task, actor_body, self.trunk.output_size, "relu", _norm(s, s.ACTOR_LAYER_NORM))
        self.critics = [
            build.head(
                "CRITIC_NETWORK",
                critic_body,
                inputs=self.trunk.output_size + observer.width(observer.for_critic) + task.actions.size,
                outputs=critic_outputs,
                activation=s.CRITIC_ACTIVATION,
                norm=_norm(s, s.USE_LAYER_NORM),
                quadratic_units=s.QUADRATIC_UNITS,
                needs_graph=False,
            )
            for _ in range(s.NUM_CRITICS)
        ]
        self.critic_blocks = [self.trunk, *self.critics]
        self.variables = [variable for block in (self.trunk, self.actor, *self.critics) for variable in block.variables]
        if s.RESIDUAL is not None:  # the correction starts at zero
            for variable in self.actor.variables[-2:]:
                variable.assign(0 * variable)

    def encode(self, fields: Tensors) -> tf.Tensor:
        """From normalised fields to [B, features]: first what the actor sees, and then what only the critic does."""
        observer = self.task.observer
        shared = self.trunk(*(fields[name] for name in observer.for_actor))
        return (
            tf.concat([shared, *(fields[name] for name in observer.for_critic)], -1) if observer.for_critic else shared
        )


class Networks:
    """The `networks` of a term, within one update. A pass that is asked for several times is made once.

    Args:
        fields: The normalised observations that the update is about, by field.
        observations: The same, if they are encoded already.
        actor: In place of that of `blocks`.
        trains_actor, trains_critic: That network is being updated, so it runs in training mode.
    """

    def __init__(
        self,
        blocks: ActorCritics,
        critic: Critic,
        batch: Batch,
        fields: Tensors,
        observations: tf.Tensor | None = None,
        actor: Block | None = None,
        trains_actor: bool = False,
        trains_critic: bool = False,
    ) -> None:
        self.encode = blocks.encode
        self.observations = blocks.encode(fields) if observations is None else observations
        self.heads = Heads(blocks.task.actions)
        self.fields = fields
        self._critic, self._extras = critic, batch.extras
        self._actor_block = actor or blocks.actor
        self._critic_block = blocks.critics[0]
        self._actor_inputs = blocks.trunk.output_size
        self._trains_actor, self._trains_critic = trains_actor, trains_critic
        self._passes: dict[tuple, tuple] = {}
        self._remembers = True

    def actor(self, observations: tf.Tensor) -> tf.Tensor:
        """The actions without noise, [B, actions]: in half ranges, or one-hot for a choice."""
        return self._once(self._act, observations)

    def q(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """The critic's expected return, [B], in the reward's units."""
        return self._extras["origin"] + self._extras["unit"] * self._value(observations, actions)

    def actor_outputs(self, observations: tf.Tensor) -> tf.Tensor:
        """The actor's last layer, before tanh."""
        return self._once(self._run_actor, observations)

    def critic_outputs(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """The critic's last layer: logits over its atoms, or whatever else CRITIC makes of it."""
        return self._once(self._run_critic, observations, actions)

    def objective(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """What the actor maximises, [B]: `q` without a unit, on a scale where one step's regret is about 1."""
        return self._once(self._objective, observations, actions)

    def loss_from_charges(self, charges: tf.Tensor, every: int = 1) -> tf.Tensor:
        """By how much these charges, in the reward's units, lower the actor's objective on every so many rows."""
        values = tf.stop_gradient(self._value(self.observations, self.actor(self.observations)))[::every]
        objective = self._critic.objective
        return tf.reduce_mean(objective(values) - objective(values - charges / self._extras["unit"]))

    def with_critic(self, block: Block) -> "Networks":
        """The same, with a twin in place of the first critic."""
        twin = copy.copy(self)
        twin._critic_block = block
        twin._passes = {}
        return twin

    def unshared(self) -> "Networks":
        """The same, but every pass is made anew and in inference mode, so that a term may take gradients of it."""
        own = copy.copy(self)
        own._remembers = own._trains_actor = own._trains_critic = False
        return own

    def _once(self, function: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
        if not self._remembers:
            return function(*tensors)
        key = (function.__name__, *map(id, tensors))
        if key not in self._passes:
            self._passes[key] = (function(*tensors), tensors)  # the tensors are kept, so that no id is used again
        return self._passes[key][0]

    def _run_actor(self, observations: tf.Tensor) -> tf.Tensor:
        has_more = observations.shape[-1] > self._actor_inputs
        inputs = observations[:, : self._actor_inputs] if has_more else observations
        return self._actor_block(inputs, training=self._trains_actor)

    def _act(self, observations: tf.Tensor) -> tf.Tensor:
        outputs = self.actor_outputs(observations)
        is_own = observations is self.observations  # the masks of any others are unknown
        return self.heads.greedy(self.heads.masked(outputs, self.fields) if is_own else outputs)

    def _run_critic(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        is_first_pass = not any(key[0] == "_run_critic" for key in self._passes)  # which is on the batch's own actions
        return self._critic_block(
            tf.concat([observations, actions], -1), training=self._trains_critic and is_first_pass
        )

    def _value(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return self._once(self._critic.value, self.critic_outputs(observations, actions))

    def _objective(self, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return self._critic.objective(self._value(observations, actions))


def add_up(
    terms: Sequence[Term], batch: Batch, networks: Networks, taken: Collection[str]
) -> tuple[tf.Tensor | float, dict[str, tf.Tensor]]:
    """The terms' sum, and each of them under a name for the logs. Those in `taken` are in use already."""
    results: dict[str, tf.Tensor] = {}
    for term in terms:
        function = term.func if isinstance(term, functools.partial) else term
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        value = term(batch, networks if getattr(term, "shares_passes", False) else networks.unshared())
        if not (tf.is_tensor(value) or isinstance(value, int | float)) or np.size(np.empty(np.shape(value))) != 1:
            found = f"a tensor of shape {value.shape}" if tf.is_tensor(value) else f"{value!r:.40}"
            raise Refusal(f"The loss {name} returned {found}. Return one number, such as tf.reduce_mean(...).")
        tags = itertools.chain([f"loss/{name}"], (f"loss/{name}_{number}" for number in itertools.count(2)))
        tag = next(tag for tag in tags if tag not in {*results, *taken, "loss/actor", "loss/critic"})
        results[tag] = tf.reshape(tf.cast(value, tf.float32), ())
    return sum(results.values()), results


def built_in_actor_losses(settings: Settings, task: Task) -> list[Any]:
    """The terms that the recipe adds to the actor's loss on this task."""
    smoothness = _USUAL_SMOOTHNESS if settings.SMOOTHNESS is None else settings.SMOOTHNESS
    terms: list[Any] = []
    if smoothness and task.actions.is_continuous.any():
        terms.append(Smoothness(smoothness, task))
    if task.actions.choices:
        terms.append(Ranking())
    return terms


class ActionChanges:
    """A base for terms that charge for how far the actor moves the continuous actuators from one step to the next."""

    shares_passes = True

    def __init__(self, task: Task) -> None:
        self.sees_position = "last_action" in task.observer.fields
        self._applied = DifferentiableActionMap(task)

    def extras(self, sample: Sample, learner: "D4PGLearner") -> dict[str, Any]:
        if self.sees_position:
            return {}
        return {"successors": learner.replay.unpack(sample.rows["next_observations"][:, ::PAIRED_EVERY])}

    def changes(self, batch: Batch, networks: Networks) -> tf.Tensor:
        """In half ranges: for each row if the policy sees where the actuators stand, else for one in PAIRED_EVERY."""
        actions, raw = networks.actor(batch.observations), batch.extras["raw"].observations
        if self.sees_position:
            return self.moves(actions, raw, networks)
        successors = batch.extras["successors"]
        next_outputs = networks.actor_outputs(networks.encode(normalise(successors, batch.extras["normalisers"])))
        before = self._applied(actions, raw)[::PAIRED_EVERY]
        return networks.heads.continuous_columns(self._applied(tf.tanh(next_outputs), successors) - before)

    def moves(self, actions: tf.Tensor, raw_observations: Tensors, networks: Networks) -> tf.Tensor:
        """How far these actions take each actuator from where it stands."""
        moves = self._applied(actions, raw_observations) - raw_observations["last_action"]
        return networks.heads.continuous_columns(moves)


class Smoothness(ActionChanges):
    """A penalty on changes of action, whose weight rises from zero as the run begins."""

    __name__ = "smoothness"

    def __init__(self, weight: float, task: Task) -> None:
        super().__init__(task)
        self._weight = weight

    def extras(self, sample: Sample, learner: "D4PGLearner") -> dict[str, Any]:
        weight = self._weight * min(1, int(learner.updates.numpy()) / _SMOOTHNESS_RAMP_UPDATES)
        learner.record({"loss/smoothness_weight": weight})
        return super().extras(sample, learner) | {"smoothness_weight": weight * learner.policy_gradient_weight}

    def __call__(self, batch: Batch, networks: Networks) -> tf.Tensor:
        return batch.extras["smoothness_weight"] * losses.smoothness_loss(self.changes(batch, networks))


class Ranking:
    """The policy gradient of choices: one choice of each action is swapped for another option, and the two compared."""

    __name__ = "ranking"
    shares_passes = True

    def extras(self, sample: Sample, learner: "D4PGLearner") -> dict[str, Any]:
        return {"option_draws": learner.rng.random(sample.rows["actions"].shape, np.float32)}

    def __call__(self, batch: Batch, networks: Networks) -> tf.Tensor:
        heads, observations = networks.heads, batch.observations
        actions = networks.actor(observations)
        chosen = tf.stop_gradient(actions)
        is_candidate = networks.fields["mask"] & (chosen == 0) & (heads.continuous == 0)
        option = tf.argmax(tf.where(is_candidate, batch.extras["option_draws"], -1.0), -1)
        is_same_choice = tf.gather(heads.choice_of, option)[:, None] == heads.choice_of
        swapped = tf.where(is_same_choice, tf.one_hot(option, actions.shape[1]), chosen)
        value_gaps = networks.objective(observations, swapped) - networks.objective(observations, actions)
        logit_gaps = tf.reduce_sum((swapped - chosen) * networks.actor_outputs(observations), -1)
        loss = losses.ranking_loss(logit_gaps, value_gaps, tf.reduce_any(is_candidate, -1))
        return batch.extras["policy_gradient_weight"] * loss


class Cloning:
    """Imitation of DEMONSTRATIONS, and of CONTROLLER where it was asked. A head start sets its `weight`."""

    __name__ = "cloning"
    shares_passes = True
    weight = 0.0

    def extras(self, sample: Sample, learner: "D4PGLearner") -> dict[str, Any]:
        task, logged = learner.task, sample.rows.shape[1] - sample.indices.shape[1]
        targets = sample.rows["actions"].copy()
        has_target = np.zeros(sample.rows.shape, bool)
        has_target[:, :logged] = True
        if task.preprocessing.has_controller:
            observations = sample.rows["observations"][:, logged:]
            targets[:, logged:] = task.actions.asking_for(observations["suggestion"], observations)
            # The field is blank where the controller was not asked. Under RESIDUAL it always is.
            has_target[:, logged:] = observations["suggestion"].any(-1) | (task.actions.residual is not None)
        share = np.maximum(has_target.mean(1, keepdims=True), _LEAST_CLONED_SHARE)
        return {"cloning_targets": targets, "cloning_weights": self.weight * has_target / share}

    def __call__(self, batch: Batch, networks: Networks) -> tf.Tensor:
        heads, outputs = networks.heads, networks.actor_outputs(batch.observations)
        log_probabilities = tf.zeros_like(outputs)
        if heads.has_choices:  # a logged option that the mask forbids teaches nothing
            log_probabilities = heads.log_chances(heads.masked(outputs, networks.fields))
            log_probabilities = tf.where(networks.fields["mask"], log_probabilities, 0.0)
        actions, targets = networks.actor(batch.observations), batch.extras["cloning_targets"]
        errors = losses.cloning_loss(actions, log_probabilities, targets, heads.continuous)
        return tf.reduce_mean(batch.extras["cloning_weights"] * errors)


def _norm(settings: Settings, wants_layer_norm: bool) -> str | None:
    if settings.USE_BATCH_NORM:
        return "batch"
    return "layer" if wants_layer_norm else None
