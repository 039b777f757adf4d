"""Presets, and the one table of tasks known by name."""

# Turns off everything that our recipe adds to the papers.
PLAIN: dict[str, object] = {
    "MEMORY": False,
    "HINDSIGHT": False,
    "CUT_RUNAWAYS": False,
    "START_FROM_PI": False,
    "NORMALISE_OBSERVATIONS": False,
    "WARMUP_STEPS": 1000,
    "NOISE_SPREAD": 1.0,
    "NOISE_CORRELATION": 0.0,
    "NOISE_BURSTS": False,
    "NOISE_DECAY": 1.0,
    "NOISE_END": 1.0,
    "ATOM_SPACING": "even",
    "QUADRATIC_UNITS": 0,
    "CRITIC_ACTIVATION": "relu",
    "ACTOR_LAYER_NORM": False,
    "USE_LAYER_NORM": False,
    "OPTIMISER": "adam",
    "WEIGHT_DECAY": 0.0,
    "LEARNING_RATE_END": 1.0,
    "SMOOTHNESS": 0.0,
    "SATURATION_PENALTY": 0.0,
    "ACTOR_DELAY": 1,
    "USE_TARGET_ACTOR": True,
    "AVERAGE_POLICY": False,
}
_PUBLISHED = PLAIN | {
    "BATCH_SIZE": 256,
    "ACTOR_LEARNING_RATE": 1e-4,
    "CRITIC_LEARNING_RATE": 1e-4,
    "N_STEP_RETURNS": 5,
    "NUM_ATOMS": 51,
    "NOISE_SCALE": 0.3,
}

PRESETS: dict[str, dict[str, object]] = {
    # Barth-Maron et al. (2018), on the control suite. What the paper leaves open is as in DeepMind's Acme.
    "paper": _PUBLISHED
    | {
        "ACTOR_NETWORK": (256, 256, 256),
        "CRITIC_NETWORK": (512, 512, 256),
        "ACTOR_LAYER_NORM": True,
        "USE_LAYER_NORM": True,
        "TARGET_UPDATE_PERIOD": 100,
        "MAX_GRAD_NORM": 40.0,
        "UPDATE_AGENT_STEPS": 1000,
        "ENV_STEPS_PER_UPDATE": 8.0,
        "PRIORITY_ALPHA": 1.0,
        "PRIORITY_BETA_START": 1.0,
    },
    # The sizes and rates that D4PG scripts for TensorFlow 1 commonly use.
    "classic": _PUBLISHED
    | {
        "WARMUP_STEPS": 8000,
        "DENSE1_SIZE": 400,
        "DENSE2_SIZE": 300,
        "TAU": 0.001,
        "ENV_STEPS_PER_UPDATE": 1.0,
        "PRIORITY_ALPHA": 0.6,
        "PRIORITY_EPSILON": 1e-5,
        "NOISE_DECAY": 0.9999,
        "UPDATE_AGENT_EP": 10,
    },
    # The networks that the biggest tasks get by default.
    "large": {"DENSE1_SIZE": 256, "DENSE2_SIZE": 256},
    # For many cores or a GPU: each step is replayed as often as by default, in batches large enough to share out.
    "big-machine": {"DENSE1_SIZE": 256, "DENSE2_SIZE": 256, "BATCH_SIZE": 1024, "ENV_STEPS_PER_UPDATE": 32.0},
    # For tasks in which an action pays off hundreds of steps later. One action then moves a tenth as much of the
    # value's range, so the usual saturation penalty would outweigh it.
    "far-sighted": {"DISCOUNT_RATE": 0.999, "N_STEP_RETURNS": 10, "SATURATION_PENALTY": 0.001},
    # For tasks in which a heavy penalty for failing teaches a policy to stand still.
    "bold": {"DENSE1_SIZE": 256, "DENSE2_SIZE": 256, "ACTION_REPEAT": 3, "REWARD_CLIP": 5.0},
    # For bodies that fall easily. Returns over N real steps offset the critic's optimism.
    "cautious": {"N_STEP_RETURNS": 5, "NOISE_SCALE": 0.1},
}

D4PG_ONLY_PRESETS = ("paper", "classic")

DEFAULT_BUDGET = 1_000_000

# Environment steps, where they differ from DEFAULT_BUDGET.
BUDGETS: dict[str, dict[str, int]] = {
    "Pendulum-v1": {"D4PG": 50_000, "PPO": 200_000},
    "MountainCarContinuous-v0": {"D4PG": 60_000},
    "InvertedPendulum-v5": {"D4PG": 60_000},
    "Reacher-v5": {"D4PG": 250_000},
    "LunarLanderContinuous-v3": {"D4PG": 550_000},
    "BipedalWalker-v3": {"D4PG": 600_000},
    "BipedalWalkerHardcore-v3": {"D4PG": 1_600_000},
    "Swimmer-v5": {"D4PG": 600_000},
    "Ant-v5": {"D4PG": 800_000},
    "Humanoid-v5": {"D4PG": 1_600_000},
    "dm_control/cartpole-swingup-v0": {"D4PG": 250_000},
    "dm_control/walker-walk-v0": {"D4PG": 250_000},
    "CartPole-v1": {"D4PG": 50_000, "PPO": 100_000, "A3C": 300_000, "ACER": 300_000},
}

_MUJOCO = ("InvertedPendulum", "Reacher", "Swimmer", "Hopper", "HalfCheetah", "Walker2d", "Ant", "Humanoid")

# Ids that Gymnasium cannot run any more.
OLD_IDS: dict[str, str] = {
    "Pendulum-v0": "Pendulum-v1",
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
    "BipedalWalker-v2": "BipedalWalker-v3",
    "BipedalWalkerHardcore-v2": "BipedalWalkerHardcore-v3",
    **{f"{name}-v{version}": f"{name}-v5" for name in _MUJOCO for version in (1, 2, 3)},
}

# The module that registers the ids of a namespace, and the extra that brings it.
NAMESPACES: dict[str, tuple[str, str | None]] = {
    "dm_control": ("shimmy", "dm-control"),
    "d4pg": ("d4pg.envs.snake", None),
}

# The extra that Gymnasium's own tasks need, by the package that they live in.
EXTRAS: dict[str, str] = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
