"""Every training setting. params.py and the settings page are written from this file."""

from dataclasses import dataclass

from d4pg.config import fields
from d4pg.config.fields import MOST_UNITS, setting

DEFAULT_DISCOUNT = 0.99
IN_RUN_DIR = "<run>"  # the default of paths for which None means "write nothing"

ALGOS = ("D4PG", "DDPG", "TD3", "PPO", "A3C", "ACER")  # see algorithms/builtin.py
_USUAL_N_STEPS = 5

_D4PG = ("D4PG",)  # and DDPG and TD3, which are forms of it
_PPO = ("PPO",)
_ACER = ("ACER",)
_STOCHASTIC = ("PPO", "A3C", "ACER")


# fmt: off
@dataclass(frozen=True)
class Settings:
    """The settings of a training run: what `train_params` in a params file may hold."""

    ENV: object = setting(
        None,
        'The simulator: a Gymnasium id, "module:Id-v0", "module:callable", "file.py:callable", a class or a '
        "function.", fixed=True, heading="Task")
    ENV_KWARGS: dict = setting({}, "Keyword arguments for the simulator.", fixed=True)
    EVAL_ENV_KWARGS: dict = setting({}, "Arguments that replace those of ENV_KWARGS in evaluations.", fixed=True)
    SHARED_KWARGS: tuple[str, ...] | None = setting(
        None, "The names in ENV_KWARGS whose text may go into policy files, exports, reports and trackers.",
        parse=fields.texts)
    ALGO: object = setting(
        "D4PG", f"The learning algorithm: {', '.join(ALGOS)}, or a subclass of d4pg.Algorithm.",
        parse=fields.name_or_code(*ALGOS), fixed=True)
    PRESET: str | None = setting(None, "A named set of values. Any setting that you give overrides it.", fixed=True)
    RANDOM_SEED: int = setting(
        0, "The seed from which all of a run's random numbers derive.", low=0, high=2**64, fixed=True)
    DISCOUNT_RATE: float | None = setting(
        DEFAULT_DISCOUNT,
        "The discount factor, for a horizon of 1 / (1 - DISCOUNT_RATE) steps. Unless given, quick loops get less.",
        low=0, high=1, fixed=True)
    MAX_EP_LENGTH: int | None = setting(
        None, "Steps after which an episode is truncated. None: the simulator's own limit, or else 10,000.", low=1)
    ACTION_REPEAT: int = setting(
        1, "The number of simulator steps for which each action is held. Together they count as one step.",
        low=1, high=100_000, fixed=True)
    REWARD_CLIP: float | None = setting(
        None, "Clip rewards to plus or minus this for learning. Logged returns are not clipped.", above=0, fixed=True)
    FRAME_STACK: int = setting(1, "How many of the latest observations the policy sees.", low=1, high=64, fixed=True)
    FROM_PIXELS: bool = setting(False, "Use the simulator's rendered picture as the observation.", fixed=True)
    FRAME_SIZE: int | None = setting(
        None, "Resize images to this many pixels square. None: 64 if a side is over 96, and otherwise unchanged.",
        low=8, high=256, fixed=True)
    GREYSCALE: bool = setting(False, "Convert colour images to greyscale.", fixed=True)
    IMAGES: bool | tuple[str, ...] | None = setting(
        None,
        "Which observations are images: keys of a Dict, True for all or False for none. None: judged from the "
        "space.", parse=fields.keys_or_flag, fixed=True)
    CRITIC_ONLY: tuple[str, ...] | None = setting(
        None, "Keys of a Dict observation that only the critic sees.", parse=fields.texts, fixed=True)
    HINDSIGHT: bool | None = setting(
        None, "Hindsight experience replay. None: on if the simulator has Gymnasium's goal interface.", algos=_D4PG)
    CUT_RUNAWAYS: bool = setting(
        True, "End a training episode early when its cost grows far beyond what the task imposes.", algos=_D4PG)
    START_FROM_PI: bool = setting(
        True, "With TRACKING, tune a PI to begin as, and to set the defaults of MAX_TRAVEL and DISCOUNT_RATE.")
    MAX_ACTION_CHANGE: tuple[float, ...] | None = setting(
        None, "A rate limit: the largest change of action per step, in its own units. A number, or one per actuator.",
        parse=fields.positive_numbers, fixed=True)

    MEMORY: bool | None = setting(
        None,
        "The policy also sees a summary of past observations and actions. None: on if a test shows that it helps.",
        fixed=True, heading="Control loops")
    TRACKING: fields.SignalPairs | None = setting(
        None, 'Each measured signal and its set-point, by key or by index: {"pv": "sp"} or {0: 3}.',
        parse=fields.signal_pairs, fixed=True)
    MAX_TRAVEL: float | None = setting(
        None,
        "A budget for the mean change of action per step, in half ranges. None: twice that of CONTROLLER or, with "
        "TRACKING, of a tuned PI; otherwise no budget.", above=0, high=2)
    LIMITS: fields.Bounds | None = setting(
        None, 'Bounds that must hold at every step, on signals or on numbers in info: {"wall": (None, 300)}.',
        parse=fields.bounds, algos=_D4PG, fixed=True)
    RANDOMISE: fields.Ranges | None = setting(
        None, 'Ranges from which training episodes draw "actuator_gain", "dead_time" or any argument of the simulator.',
        parse=fields.ranges, fixed=True)

    START_FROM: str | None = setting(
        None, "A policy file or a run's folder, whose weights a new run starts from.", heading="A head start")
    CONTROLLER: object = setting(
        None,
        "Your existing controller, from observation to action: a function, a class with __call__ and an optional "
        'reset(), or "pi" for PI loops that d4pg tunes. None: "pi" with TRACKING and no other head start.',
        parse=fields.controller, algos=_D4PG)
    RESIDUAL: float | None = setting(
        None, "Learn a correction to CONTROLLER, of at most this share of half the action range. None: replace it.",
        above=0, high=2, algos=_D4PG, fixed=True)
    DEMONSTRATIONS: tuple[str, ...] | None = setting(
        None, "Logs to learn from: a CSV file, a folder or list of them, or a local Minari dataset's id.",
        parse=fields.texts, algos=_D4PG, fixed=True)

    NUM_STEPS_TRAIN: int | None = setting(None, "Stop after this many learner updates.", low=1, heading="When to stop")
    MAX_ENV_STEPS: int | None = setting(
        None, "Stop after this many environment steps. If no limit is set, a task's default budget applies.", low=1)
    MAX_SECONDS: float | None = setting(None, "Stop after this many seconds of wall-clock time.", above=0)
    TARGET_RETURN: float | None = setting(None, "Stop when an evaluation's mean return reaches this.")

    NUM_AGENTS: int | None = setting(
        None, "The number of processes that collect experience. None: chosen from the cores and the simulator's speed.",
        low=1, high=1024, heading="Workers")
    ENVS_PER_AGENT: int | None = setting(
        None, "Simulators in each agent. None: several for Gymnasium's and d4pg's own tasks, and otherwise 1.",
        low=1, high=256)
    LEARNER_THREADS: int | None = setting(
        None, "CPU threads for the learner. None: 1 for small networks, more for large ones.",
        low=1, high=1024)
    DEVICE: str = setting(
        "auto", 'Where the learner runs. "auto" takes a GPU if there is one.', choices=("auto", "cpu", "gpu"))
    LAUNCHER: str = setting(
        "processes", 'Where agents and the evaluator run. "inline" keeps them in one process, for a debugger.',
        choices=("processes", "inline", "ray"))
    RAY_ADDRESS: str | None = setting(
        None, "host:port of a Ray cluster's head. None: the cluster that this machine has joined.")
    AGENT_TIMEOUT: float = setting(
        120.0, "A simulator that spends this many seconds in one reset or step is restarted.", above=0)
    REPRODUCIBLE: bool = setting(False, "Make the same seed and step budget give the same last.npz, bit for bit.")
    RENDER: bool = setting(False, "Show the first agent's simulator, which then runs at the display's frame rate.")

    NUM_EPS_EVAL: int = setting(10, "Episodes per evaluation.", low=1, high=100_000, heading="Evaluation")
    EVAL_EVERY: int | None = setting(
        None, "Environment steps between evaluations. None: as often as EVAL_CPU_SHARE allows.", low=1)
    EVAL_CPU_SHARE: float = setting(0.3, "The share of one core that the evaluator may use.", above=0, high=1)
    BEST_BY: str | None = setting(
        None, 'Among policies with equal faults and excess travel, best.npz maximises this column of eval.csv, or '
        'minimises "-column". None: the mean return.')
    SUMMED_INFO: bool | tuple[str, ...] | None = setting(
        None, "Keys of info to sum over each episode, or True for all. Each is logged as info/KEY_sum.",
        parse=fields.keys_or_flag)
    VIDEO_EVERY: int | None = setting(
        None, "Environment steps between videos of an evaluation episode, for TensorBoard and TRACKER. None: none.",
        low=1)

    RUN_DIR: str | None = setting(None, "The run's folder. None: data/ENV/ALGO_n, with the next n.", heading="Files")
    RESUME: bool = setting(False, "Continue the run in RUN_DIR or, without one, the newest run of this ENV and ALGO.")
    CKPT_FILE: str | None = setting(None, "A checkpoint to continue from.")
    CKPT_DIR: str | None = setting(None, "Keep checkpoints in a subfolder of this. None: in the run's folder.")
    LOG_DIR: str | None = setting(
        IN_RUN_DIR, "Keep TensorBoard's files in a subfolder of this, not in the run's folder. None: write none.")
    TRACKER: str | None = setting(
        None, "Also send settings, metrics and the best policy to this experiment tracker.",
        choices=("mlflow", "wandb"))
    SAVE_CKPT_STEP: int = setting(50_000, "Updates between checkpoints. Each also saves a numbered policy.", low=1)
    SAVE_CKPT_SECONDS: float = setting(300.0, "The longest time between checkpoints, in seconds.", above=0)
    KEEP_CKPTS: int = setting(3, "How many checkpoints are kept.", low=2)

    CRITIC: object = setting(
        "categorical", 'The kind of critic: "categorical", "scalar", "quantile", or a subclass of d4pg.Critic.',
        parse=fields.name_or_code("categorical", "scalar", "quantile"), algos=_D4PG, fixed=True,
        heading="Your own parts")
    ACTOR_LOSSES: tuple | None = setting(
        None, "Functions f(batch, networks), each of which returns a number to add to the actor's loss.",
        parse=fields.code_list, algos=_D4PG)
    CRITIC_LOSSES: tuple | None = setting(
        None, "The same, for the critic's loss.", parse=fields.code_list, algos=_D4PG)
    EXPLORATION: object = setting(
        None, "A class, made as cls(rng), whose explore(actions, progress) replaces the noise after the warm-up.",
        parse=fields.a_callable, algos=_D4PG)
    CALLBACKS: tuple | None = setting(None, "Instances or subclasses of d4pg.Callback.", parse=fields.code_list)

    ACTOR_NETWORK: object = setting(
        None,
        "The actor's hidden layers: a list of widths, or a function from one Keras tensor to another. None: "
        "DENSE1_SIZE and DENSE2_SIZE; without those, D4PG's has half of the critic's widths, and at least 64.",
        parse=fields.network, fixed=True, heading="Networks")
    CRITIC_NETWORK: object = setting(
        None, "The critic's hidden layers, in the same forms.", parse=fields.network, fixed=True)
    DENSE1_SIZE: int | None = setting(
        None, "Units in the first hidden layer. None: 64, 128 or 256, growing with the number of signals.",
        low=1, high=MOST_UNITS, fixed=True)
    DENSE2_SIZE: int | None = setting(
        None, "Units in the second hidden layer, with the same default.", low=1, high=MOST_UNITS, fixed=True)
    FINAL_LAYER_INIT: float = setting(
        0.003, "The output layers' initial weights are uniform within plus or minus this.", low=0, high=10)
    NORMALISE_OBSERVATIONS: bool = setting(
        True, "Standardise observations by their running mean and variance.", fixed=True)
    BATCH_SIZE: int = setting(128, "Transitions in each gradient step.", low=1, high=65_536, algos=("D4PG", "PPO"))
    ACTOR_LEARNING_RATE: float = setting(
        1e-3, "The actor's learning rate. D4PG's optimiser is SOAP by default, and the other algorithms' is Adam.",
        above=0)
    CRITIC_LEARNING_RATE: float = setting(1e-3, "The critic's learning rate.", above=0)
    LEARNING_RATE_END: float = setting(
        0.1, "Both learning rates fall linearly to this fraction of their value over the budget.", low=0, high=1)
    MAX_GRAD_NORM: float | None = setting(
        None, "The actor's and the critic's gradients are each clipped to this norm. None: no clipping.", above=0)
    WARMUP_STEPS: int | None = setting(
        None,
        "Steps of random actions, or of CONTROLLER's, before the policy acts; at most a quarter of MAX_ENV_STEPS. "
        "None: 4,000, or 1,000 if you give a head start.", low=0)
    PRINT_SUMMARY: bool = setting(False, "Print the networks' layers at the start.")

    SMOOTHNESS: float | None = setting(
        None,
        "The weight of the actor's penalty on changes of action, whatever the task's units. None: 4.",
        low=0, high=1e6, algos=_D4PG, heading="D4PG")
    ENV_STEPS_PER_UPDATE: float | None = setting(
        4.0, "Environment steps collected for each gradient update. Lower it to learn more from each step.",
        low=0.001, high=100_000, algos=_D4PG)
    REPLAY_MEM_SIZE: int | None = setting(
        None, "The replay buffer's capacity in steps. None: 1,000,000, or as many as fit in a quarter of the memory.",
        low=1, algos=("D4PG", "ACER"), fixed=True)
    N_STEP_RETURNS: int | None = setting(
        None,
        "The number of rewards that are summed before bootstrapping. None: a mix of 5 and 1, with fewer of 5 "
        "where exploration biases them.",
        low=1, high=500, algos=_D4PG, fixed=True)
    NUM_CRITICS: int = setting(
        1, "With 2, each target comes from the critic whose mean is lower.", low=1, high=2, algos=_D4PG, fixed=True)
    NUM_ATOMS: int = setting(
        32, "The number of atoms, or of quantiles, in the critic's return distribution.",
        low=2, high=2001, algos=_D4PG, fixed=True)
    ATOM_SPACING: str = setting(
        "focused", '"focused" puts more atoms near the best return. Giving V_MIN or V_MAX implies "even".',
        choices=("focused", "even"), algos=_D4PG, fixed=True)
    V_MIN: float | None = setting(
        None, "The lowest return of the critic's support. None: set from the returns seen.", algos=_D4PG, fixed=True)
    V_MAX: float | None = setting(
        None, "The highest return of the critic's support. None: set from the returns seen.", algos=_D4PG, fixed=True)
    REWARD_SCALE: float | None = setting(
        None,
        "Multiplies the rewards to which V_MIN and V_MAX apply, and those that a scalar or quantile critic learns. "
        "None: 1 for the former, and found from the returns for the latter.", above=0, algos=_D4PG, fixed=True)
    PRIORITY_ALPHA: float = setting(
        0.3, "The exponent of prioritised replay. 0 samples uniformly.", low=0, high=1, algos=_D4PG, fixed=True)
    PRIORITY_BETA_START: float = setting(
        0.4, "The exponent of the importance weights at the start.", low=0, high=1, algos=_D4PG)
    PRIORITY_BETA_END: float = setting(
        1.0, "The exponent of the importance weights at the end of the budget.", low=0, high=1, algos=_D4PG)
    PRIORITY_EPSILON: float = setting(1e-3, "Added to every priority, so that none is zero.", above=0, algos=_D4PG)
    NOISE_SCALE: float = setting(
        0.2, "The standard deviation of the exploration noise, as a share of half the action range.",
        low=0, high=10, algos=_D4PG)
    NOISE_SPREAD: float = setting(
        2.5, "Each episode draws its noise scale, from NOISE_SCALE divided by this to NOISE_SCALE times this.",
        low=1, high=100, algos=_D4PG)
    NOISE_CORRELATION: float = setting(
        0.95,
        "The noise's step-to-step correlation in every fourth episode. With n actuators it is raised to the power "
        "n squared.", low=0, high=0.9999, algos=_D4PG)
    NOISE_BURSTS: bool = setting(
        True, "While a sparse reward stays at its lowest, now and then hold a random action for some steps.",
        algos=_D4PG)
    NOISE_DECAY: float = setting(
        0.9999, "Multiplies the noise scale after each episode of an agent.", above=0, high=1, algos=_D4PG)
    NOISE_FLOOR: float = setting(
        0.25, "NOISE_DECAY stops at this fraction of the initial scale.", low=0, high=1, algos=_D4PG)
    NOISE_END: float = setting(
        0.2, "The noise scale also falls linearly to this fraction over the budget.", low=0, high=1, algos=_D4PG)
    UPDATE_AGENT_EP: int | None = setting(
        None, "Agents take new weights after this many episodes. None: as soon as the learner has new ones.",
        low=1, algos=_D4PG)
    UPDATE_AGENT_STEPS: int | None = setting(
        None, "Agents take new weights after this many of their own steps. None: as UPDATE_AGENT_EP says.",
        low=1, algos=_D4PG)
    OPTIMISER: str = setting(
        "soap", '"soap" is SOAP: Adam in the eigenbasis of each layer\'s preconditioner. "adam" is plain Adam.',
        choices=("soap", "adam"), algos=_D4PG, fixed=True)
    TAU: float = setting(
        0.05, "The share by which target networks move towards the online networks at each update.",
        above=0, high=1, algos=_D4PG)
    TARGET_UPDATE_PERIOD: int | None = setting(
        None, "Copy the online networks to the targets after this many updates, in place of TAU.", low=1, algos=_D4PG)
    TARGET_NOISE: float = setting(
        0.0, "The standard deviation of noise on the target's action, in half ranges. It is clipped at 2.5 times this.",
        low=0, high=10, algos=_D4PG)
    ACTOR_DELAY: int = setting(2, "Critic updates per actor update.", low=1, high=1000, algos=_D4PG)
    USE_TARGET_ACTOR: bool = setting(
        False, "Bootstrap with the target actor's action, not the online actor's.", algos=_D4PG)
    AVERAGE_POLICY: bool = setting(
        True, "Evaluate and save the target actor, which is an average of recent actors.", algos=_D4PG)
    SATURATION_PENALTY: float = setting(
        0.01,
        "The weight of a penalty on the actor's squared output before tanh, which keeps its gradient from "
        "vanishing.", low=0, algos=_D4PG)
    SATURATION_MARGIN: float = setting(
        1.0, "Outputs up to this size are exempt from SATURATION_PENALTY, so that it does not bias them.",
        low=0, algos=_D4PG)
    CRITIC_L2_LAMBDA: float = setting(0.0, "The weight of an L2 penalty on the critic's weights.", low=0, algos=_D4PG)
    WEIGHT_DECAY: float = setting(
        0.05, "Decoupled weight decay: each update shrinks weights by this times the learning rate.",
        low=0, high=10, algos=_D4PG)
    QUADRATIC_UNITS: int = setting(
        4, "Extra units in the critic, each the logarithm of a learnt quadratic form. A Keras function gets none.",
        low=0, high=64, algos=_D4PG, fixed=True)
    CRITIC_ACTIVATION: str = setting(
        "silu", "The activation of the critic's hidden layers.", choices=("silu", "relu"), algos=_D4PG, fixed=True)
    ACTOR_LAYER_NORM: bool = setting(True, "Layer normalisation in the actor.", algos=_D4PG, fixed=True)
    USE_LAYER_NORM: bool = setting(True, "Layer normalisation in the critic.", algos=_D4PG, fixed=True)
    USE_BATCH_NORM: bool = setting(
        False, "Batch normalisation in both networks, in place of layer normalisation.", algos=_D4PG, fixed=True)

    ROLLOUT_STEPS: int = setting(
        2048, "Steps collected for each update: by all agents together for PPO, and by one agent for A3C and ACER.",
        low=1, high=1_000_000, algos=_STOCHASTIC, heading="PPO, A3C and ACER")
    ENTROPY_BONUS: float = setting(0.01, "The weight of the entropy bonus.", low=0, algos=_STOCHASTIC)
    GAE_LAMBDA: float = setting(
        0.95, "Lambda of generalised advantage estimation: 0 uses one step, and 1 the whole rollout.",
        low=0, high=1, algos=("PPO", "A3C"))
    NUM_EPOCHS: int = setting(10, "Passes over each rollout.", low=1, high=1000, algos=_PPO)
    PPO_OBJECTIVE: str = setting(
        "clip", "Clip the probability ratio, or add an adaptive KL penalty.", choices=("clip", "kl"), algos=_PPO)
    CLIP_RANGE: float = setting(0.2, "The probability ratio is clipped to 1 plus or minus this.", above=0, algos=_PPO)
    KL_TARGET: float = setting(0.01, "The KL divergence per update that the penalty aims for.", above=0, algos=_PPO)
    KL_BAND: float = setting(
        1.5, "The KL penalty adapts when the divergence is off target by this factor.", low=1, algos=_PPO)
    KL_MULTIPLIER: float = setting(2.0, "The factor by which the KL penalty adapts.", low=1, algos=_PPO)
    KL_STOP: float = setting(
        4.0, "With the KL penalty, an update stops early at this many times KL_TARGET.", above=0, algos=_PPO)
    RECURRENT: bool = setting(False, "Give the policy an LSTM.", algos=_PPO, fixed=True)
    LSTM_SIZE: int = setting(64, "Units in the LSTM.", low=1, high=4096, algos=_PPO, fixed=True)
    SEQUENCE_LENGTH: int = setting(
        16, "Steps in a training sequence, for an LSTM and for ACER's replay.",
        low=1, high=512, algos=("PPO", "ACER"), fixed=True)
    REPLAY_RATIO: float = setting(
        4.0, "Replayed batches for each fresh one. 0 learns on-policy only.", low=0, high=64, algos=_ACER)
    REPLAY_START: int = setting(2000, "Steps to collect before replay begins.", low=0, algos=_ACER)
    IMPORTANCE_CLIP: float = setting(10.0, "Importance weights are truncated at this.", above=0, algos=_ACER)
    TRUST_REGION: float | None = setting(
        1.0, "The bound on an update's linearised KL divergence from the average policy. None: no bound.",
        above=0, algos=_ACER)
    AVERAGE_DECAY: float = setting(0.99, "The decay rate of the average policy network.", low=0, below=1, algos=_ACER)

    # These give a number even where the setting itself is None.
    @property
    def discount(self) -> float:
        """The discount factor at the start of a run."""
        return DEFAULT_DISCOUNT if self.DISCOUNT_RATE is None else self.DISCOUNT_RATE

    @property
    def stored_steps(self) -> int:
        """The rewards that a row of the replay has room for."""
        return self.N_STEP_RETURNS or _USUAL_N_STEPS

    @property
    def agents(self) -> int:
        return self.NUM_AGENTS or 1

    @property
    def envs_per_agent(self) -> int:
        return self.ENVS_PER_AGENT or 1

    @property
    def has_head_start(self) -> bool:
        return any(source is not None for source in (self.START_FROM, self.CONTROLLER, self.DEMONSTRATIONS))


@dataclass(frozen=True)
class PlaySettings:
    """The settings of `d4pg play`: what `play_params` in a params file may hold."""

    ENV: object = setting(
        None, "The simulator to play on, among whose runs the policy is looked for. None: as in training.",
        heading="Which policy")
    ALGO: str | None = setting(
        None,
        'A run such as "D4PG_2", or "D4PG" for its newest run. None: that of train_params, or else the newest run.')
    CKPT: int | str = setting("best", 'Which of the run\'s policies: "best", "last" or an update count.')
    RUN_DIR: str | None = setting(None, "A run's folder, in place of ENV and ALGO.")
    ACTOR_MODEL_DIR: str | None = setting(None, "A policy file, in place of all the above.")
    CKPT_DIR: str | None = setting(None, "Play the newest run whose checkpoints are in this folder.")
    CKPT_FILE: str | None = setting(None, "With CKPT_DIR: the checkpoint whose policy is played.")
    CONTROLLER: object = setting(
        None, "The controller that a policy trained with RESIDUAL corrects. None: the one in train_params.",
        parse=fields.controller)
    CRITIC_MODEL_DIR: str | None = setting(None, "Take the critic from this policy file.")

    ENV_KWARGS: dict = setting({}, "Overrides the arguments that the policy was evaluated with.", heading="Playing")
    NUM_EPS_PLAY: int = setting(1, "Episodes to play.", low=1, high=100_000)
    MAX_EP_LENGTH: int | None = setting(None, "Steps after which an episode is truncated. None: as in training.", low=1)
    RANDOM_SEED: int = setting(0, "The first episode's seed. Later episodes count up from it.", low=0, high=2**31)
    ACTION_MODE: str = setting("greedy", "How actions are chosen.", choices=("greedy", "sample", "epsilon-greedy"))
    EPSILON: float = setting(0.05, 'The share of random actions under "epsilon-greedy".', low=0, high=1)
    STEP_BY_STEP: bool = setting(False, "Accept or override each action from the keyboard.")
    DELAY: float = setting(0.0, "Seconds to wait after each step.", low=0, high=3600)

    RECORD_DIR: str | None = setting(
        IN_RUN_DIR, "The folder for recordings, if not the run's videos/. None: record no video.", heading="Output")
    RECORD_FORMAT: str = setting("gif", "The video's format.", choices=("gif", "mp4"))
    SHOW_CRITIC: bool = setting(False, "Draw D4PG's return distribution beside each frame.")
    RENDER: bool = setting(False, "Show a live window.")
    PRINT_STEPS: bool = setting(False, "Print each step's value, action and probabilities.")
    RECORD_CSV: bool = setting(False, "Write each step's observation, action and reward to a CSV file.")
    SNAPSHOT_STEP: int | None = setting(None, "Save the stacked frames that the policy sees at this step.", low=0)
# fmt: on
