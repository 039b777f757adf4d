"""Settings for d4pg. Only ENV is needed. The others that most users change show their defaults.

The repository's docs/settings.md lists every setting. Any can be added here, or given as NAME=VALUE to a command.
"""


class train_params:
    # The simulator: a Gymnasium id, "module:Id-v0", "module:callable", "file.py:callable", a class or a function.
    ENV = "Pendulum-v1"

    # Keyword arguments for the simulator.
    # ENV_KWARGS = {}

    # The learning algorithm: D4PG, DDPG, TD3, PPO, A3C, ACER, or a subclass of d4pg.Algorithm.
    # ALGO = "D4PG"

    # A named set of values. Any setting that you give overrides it. Choices: "paper", "classic", "large",
    # "big-machine", "far-sighted", "bold", "cautious".
    # PRESET = None

    # The seed from which all of a run's random numbers derive.
    # RANDOM_SEED = 0

    # The discount factor, for a horizon of 1 / (1 - DISCOUNT_RATE) steps. Unless given, quick loops get less.
    # DISCOUNT_RATE = 0.99

    # Stop after this many environment steps. If no limit is set, a task's default budget applies.
    # MAX_ENV_STEPS = None

    # Stop after this many seconds of wall-clock time.
    # MAX_SECONDS = None

    # Environment steps between evaluations. None: as often as EVAL_CPU_SHARE allows.
    # EVAL_EVERY = None

    # The number of processes that collect experience. None: chosen from the cores and the simulator's speed.
    # NUM_AGENTS = None

    # The run's folder. None: data/ENV/ALGO_n, with the next n.
    # RUN_DIR = None

    # Continue the run in RUN_DIR or, without one, the newest run of this ENV and ALGO.
    # RESUME = False


class play_params:
    """With nothing set, plays the best policy of the newest run of train_params' ENV."""

    # Which of the run's policies: "best", "last" or an update count.
    # CKPT = "best"

    # Episodes to play.
    # NUM_EPS_PLAY = 1

    # Draw D4PG's return distribution beside each frame.
    # SHOW_CRITIC = False

    # Show a live window.
    # RENDER = False
