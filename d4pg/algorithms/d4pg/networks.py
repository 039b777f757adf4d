"""D4PG's three networks: the trunk that encodes observations, the actor, and the critic."""

import numpy as np
import tensorflow as tf

from d4pg.config.settings import Settings
from d4pg.networks.builder import Builder, Tensors
from d4pg.networks.sizes import dense_sizes
from d4pg.policy.task import Task


class Networks:
    """The learner has two of these: the online networks, and the targets that follow them."""

    def __init__(self, settings: Settings, task: Task, rng: np.random.Generator) -> None:
        s, observer = settings, task.observer
        self._observer = observer
        build = Builder(rng, s.FINAL_LAYER_INIT, orthogonal=False)
        bodies = s.ACTOR_NETWORK, s.CRITIC_NETWORK
        actor_body, critic_body = (dense_sizes(s, task) if body is None else body for body in bodies)
        self.trunk = build.trunk(observer, "tanh", "layer")
        features = self.trunk.output_size
        self.actor = build.actor(task, actor_body, features, "relu", _norm(s, s.ACTOR_LAYER_NORM))
        self.critic = build.head(
            "CRITIC_NETWORK",
            critic_body,
            inputs=features + observer.width(observer.for_critic) + task.actions.size,
            outputs=s.NUM_ATOMS,
            activation=s.CRITIC_ACTIVATION,
            norm=_norm(s, s.USE_LAYER_NORM),
            quadratic_units=s.QUADRATIC_UNITS,
        )
        self.variables = self.trunk.variables + self.actor.variables + self.critic.variables
        if s.RESIDUAL is not None:  # the correction starts at zero
            for variable in self.actor.variables[-2:]:
                variable.assign(0 * variable)

    def features(self, observations: Tensors) -> tf.Tensor:
        """From normalised observations to the [batch, features] that the actor and the critic share."""
        return self.trunk(*(observations[name] for name in self._observer.for_actor))

    def logits(
        self, features: tf.Tensor, observations: Tensors, actions: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        """The critic's logits over its atoms, [batch, atoms]. `observations` supply the fields that only it sees."""
        critic_only = [observations[name] for name in self._observer.for_critic]
        return self.critic(tf.concat([features, *critic_only, actions], -1), training=training)


def _norm(settings: Settings, wants_layer_norm: bool) -> str | None:
    if settings.USE_BATCH_NORM:
        return "batch"
    return "layer" if wants_layer_norm else None
