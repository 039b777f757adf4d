"""Settings for d4pg. Only ENV is needed; the others are shown, commented out, with their defaults.

Most users need no more than ENV, ENV_KWARGS, MAX_ENV_STEPS, MAX_SECONDS, RUN_DIR, RESUME, CONTROLLER, START_FROM,
TRACKING, LIMITS, MAX_TRAVEL, RANDOMISE and NUM_AGENTS.
"""


class train_params:
    ENV = "Pendulum-v1"

    # --- Task ---

    # The simulator: a Gymnasium id, "module:Id-v0", "module:callable", "file.py:callable", a class or a
    # function.
    # ENV is set above.

    # Keyword arguments for the simulator.
    # ENV_KWARGS = {}

    # Arguments that replace those of ENV_KWARGS in evaluations.
    # EVAL_ENV_KWARGS = {}

    # The names in ENV_KWARGS whose text may go into policy files, exports, reports and trackers.
    # SHARED_KWARGS = None

    # The learning algorithm. It is one of "D4PG", "PPO", "A3C", "ACER".
    # ALGO = "D4PG"

    # A named set of values. Any setting that you give overrides it.
    # PRESET = None

    # The seed from which all of a run's random numbers derive.
    # RANDOM_SEED = 0

    # The discount factor, for a horizon of 1 / (1 - DISCOUNT_RATE) steps. None: set from the plant's
    # response. (PPO: 0.99, A3C: 0.995, ACER: 0.99)
    # DISCOUNT_RATE = None

    # Steps after which an episode is truncated. None: the simulator's own limit, or else 10,000.
    # MAX_EP_LENGTH = None

    # The number of simulator steps for which each action is held. Together they count as one step.
    # ACTION_REPEAT = 1

    # Clip rewards to plus or minus this for learning. Logged returns are not clipped.
    # REWARD_CLIP = None

    # How many of the latest observations the policy sees.
    # FRAME_STACK = 1

    # Use the simulator's rendered picture as the observation.
    # FROM_PIXELS = False

    # Resize images to this many pixels square. None: 64 if a side is over 96, and otherwise unchanged.
    # FRAME_SIZE = None

    # Convert colour images to greyscale.
    # GREYSCALE = False

    # Which observations are images: keys of a Dict, True for all or False for none. None: judged from the
    # space.
    # IMAGES = None

    # Keys of a Dict observation that only the critic sees.
    # CRITIC_ONLY = None

    # Hindsight experience replay. None: on if the simulator has Gymnasium's goal interface.
    # HINDSIGHT = None

    # A rate limit: the largest change of action per step, in its own units. A number, or one per actuator.
    # MAX_ACTION_CHANGE = None

    # --- Control loops ---

    # The policy also sees a summary of past observations and actions. None: on if a test shows that it
    # helps.
    # MEMORY = None

    # Each measured signal and its set-point, by key or by index: {"pv": "sp"} or {0: 3}.
    # TRACKING = None

    # A budget for the mean change of action per step, in half ranges. None: twice that of CONTROLLER or,
    # with TRACKING, of a tuned PI; otherwise no budget.
    # MAX_TRAVEL = None

    # Bounds that must hold at every step, on signals or on numbers in info: {"wall": (None, 300)}.
    # LIMITS = None

    # Ranges from which training episodes draw "actuator_gain", "dead_time" or any argument of the
    # simulator.
    # RANDOMISE = None

    # --- A head start ---

    # A policy file or a run's folder, whose weights a new run starts from.
    # START_FROM = None

    # Your existing controller, from observation to action: a function, a class with __call__ and an
    # optional reset(), or "pi" for PI loops that d4pg tunes. None: "pi" with TRACKING and no other head
    # start.
    # CONTROLLER = None

    # Learn a correction to CONTROLLER, of at most this share of half the action range. None: replace it.
    # RESIDUAL = None

    # Logs to learn from: a CSV file, a folder or list of them, or a local Minari dataset's id.
    # DEMONSTRATIONS = None

    # --- When to stop ---

    # Stop after this many learner updates.
    # NUM_STEPS_TRAIN = None

    # Stop after this many environment steps. If no limit is set, a task's default budget applies.
    # MAX_ENV_STEPS = None

    # Stop after this many seconds of wall-clock time.
    # MAX_SECONDS = None

    # Stop when an evaluation's mean return reaches this.
    # TARGET_RETURN = None

    # --- Workers ---

    # The number of processes that collect experience. None: chosen from the cores and the simulator's
    # speed. (PPO: 2)
    # NUM_AGENTS = None

    # Simulators in each agent. None: several for Gymnasium's and d4pg's own tasks, and otherwise 1.
    # ENVS_PER_AGENT = None

    # CPU threads for the learner. None: 1 for small networks, more for large ones.
    # LEARNER_THREADS = None

    # Where the learner runs. "auto" takes a GPU if there is one. It is one of "auto", "cpu", "gpu".
    # DEVICE = "auto"

    # Where agents and the evaluator run. "inline" keeps them in one process, for a debugger. It is one of
    # "processes", "inline", "ray".
    # LAUNCHER = "processes"

    # host:port of a Ray cluster's head. None: the cluster that this machine has joined.
    # RAY_ADDRESS = None

    # A simulator that spends this many seconds in one reset or step is restarted.
    # AGENT_TIMEOUT = 120.0

    # Make the same seed and step budget give the same last.npz, bit for bit.
    # REPRODUCIBLE = False

    # Show the first agent's simulator, which then runs at the display's frame rate.
    # RENDER = False

    # --- Evaluation ---

    # Episodes per evaluation.
    # NUM_EPS_EVAL = 10

    # Environment steps between evaluations. None: as often as EVAL_CPU_SHARE allows.
    # EVAL_EVERY = None

    # The share of one core that the evaluator may use.
    # EVAL_CPU_SHARE = 0.3

    # Among policies with equal faults and excess travel, best.npz maximises this column of eval.csv, or
    # minimises "-column". None: the mean return.
    # BEST_BY = None

    # --- Files ---

    # The run's folder. None: data/ENV/ALGO_n, with the next n.
    # RUN_DIR = None

    # Continue the run in RUN_DIR or, without one, the newest run of this ENV and ALGO.
    # RESUME = False

    # A checkpoint to continue from.
    # CKPT_FILE = None

    # Keep checkpoints in a subfolder of this. None: in the run's folder.
    # CKPT_DIR = None

    # Keep TensorBoard's files in a subfolder of this, not in the run's folder. None: write none.
    # LOG_DIR = "<run>"

    # Also send settings, metrics and the best policy to this experiment tracker. It is one of "mlflow",
    # "wandb".
    # TRACKER = None

    # Updates between checkpoints. Each also saves a numbered policy. (PPO: 100, A3C: 5000, ACER: 2000)
    # SAVE_CKPT_STEP = 50_000

    # The longest time between checkpoints, in seconds.
    # SAVE_CKPT_SECONDS = 300.0

    # How many checkpoints are kept.
    # KEEP_CKPTS = 3

    # --- Networks ---

    # The actor's hidden layers: a list of widths, or a function from one Keras tensor to another. None:
    # DENSE1_SIZE and DENSE2_SIZE.
    # ACTOR_NETWORK = None

    # The critic's hidden layers, in the same forms.
    # CRITIC_NETWORK = None

    # Units in the first hidden layer. None: 64, 128 or 256, growing with the number of signals. (PPO: 64,
    # ACER: 64)
    # DENSE1_SIZE = None

    # Units in the second hidden layer, with the same default. (PPO: 64, ACER: 64)
    # DENSE2_SIZE = None

    # The output layers' initial weights are uniform within plus or minus this.
    # FINAL_LAYER_INIT = 0.003

    # Standardise observations by their running mean and variance.
    # NORMALISE_OBSERVATIONS = True

    # Transitions in each gradient step.
    # BATCH_SIZE = 128

    # The actor's learning rate. D4PG's optimiser is SOAP by default, and the other algorithms' is Adam.
    # ACTOR_LEARNING_RATE = 0.001

    # The critic's learning rate. (A3C: 0.003)
    # CRITIC_LEARNING_RATE = 0.001

    # Both learning rates fall linearly to this fraction of their value over the budget.
    # LEARNING_RATE_END = 0.1

    # Steps of random actions, or of CONTROLLER's, before the policy acts; at most a quarter of
    # MAX_ENV_STEPS. None: 4,000, or 1,000 if you give a head start. (PPO: 512, A3C: 512, ACER: 512)
    # WARMUP_STEPS = None

    # Print the networks' layers at the start.
    # PRINT_SUMMARY = False

    # --- D4PG ---

    # The weight of the actor's penalty on changes of action, whatever the task's units. None: 4.
    # SMOOTHNESS = None

    # Environment steps collected for each gradient update. Lower it to learn more from each step. (D4PG:
    # 4.0)
    # ENV_STEPS_PER_UPDATE = None

    # The replay buffer's capacity in steps. None: 1,000,000, or as many as fit in a quarter of the memory.
    # (ACER: 50_000)
    # REPLAY_MEM_SIZE = None

    # The number of rewards that are summed before bootstrapping. None: a mix of 5 and 1, with fewer of 5
    # where exploration biases them.
    # N_STEP_RETURNS = None

    # The number of atoms in the critic's return distribution.
    # NUM_ATOMS = 32

    # "focused" puts more atoms near the best return. Giving V_MIN or V_MAX implies "even". It is one of
    # "focused", "even".
    # ATOM_SPACING = "focused"

    # The lowest return of the critic's support. None: set from the returns seen.
    # V_MIN = None

    # The highest return of the critic's support. None: set from the returns seen.
    # V_MAX = None

    # Multiplies the rewards to which V_MIN and V_MAX apply. It is not needed without them. None: 1.
    # REWARD_SCALE = None

    # The exponent of prioritised replay. 0 samples uniformly.
    # PRIORITY_ALPHA = 0.3

    # The exponent of the importance weights at the start.
    # PRIORITY_BETA_START = 0.4

    # The exponent of the importance weights at the end of the budget.
    # PRIORITY_BETA_END = 1.0

    # Added to every priority, so that none is zero.
    # PRIORITY_EPSILON = 0.001

    # The standard deviation of the exploration noise, as a share of half the action range.
    # NOISE_SCALE = 0.2

    # Each episode draws its noise scale, from NOISE_SCALE divided by this to NOISE_SCALE times this.
    # NOISE_SPREAD = 2.5

    # The noise's step-to-step correlation in every fourth episode. With n actuators it is raised to the
    # power n squared.
    # NOISE_CORRELATION = 0.95

    # Multiplies the noise scale after each episode of an agent.
    # NOISE_DECAY = 0.9999

    # NOISE_DECAY stops at this fraction of the initial scale.
    # NOISE_FLOOR = 0.25

    # The noise scale also falls linearly to this fraction over the budget.
    # NOISE_END = 0.2

    # Agents take new weights after this many episodes. None: as soon as the learner has new ones.
    # UPDATE_AGENT_EP = None

    # "soap" is SOAP: Adam in the eigenbasis of each layer's preconditioner. "adam" is plain Adam. It is one
    # of "soap", "adam".
    # OPTIMISER = "soap"

    # The share by which target networks move towards the online networks at each update.
    # TAU = 0.05

    # Critic updates per actor update.
    # ACTOR_DELAY = 2

    # Bootstrap with the target actor's action, not the online actor's.
    # USE_TARGET_ACTOR = False

    # Evaluate and save the target actor, which is an average of recent actors.
    # AVERAGE_POLICY = True

    # The weight of a penalty on the actor's squared output before tanh, which keeps its gradient from
    # vanishing.
    # SATURATION_PENALTY = 0.01

    # Outputs up to this size are exempt from SATURATION_PENALTY, so that it does not bias them.
    # SATURATION_MARGIN = 1.0

    # The weight of an L2 penalty on the critic's weights.
    # CRITIC_L2_LAMBDA = 0.0

    # Decoupled weight decay: each update shrinks weights by this times the learning rate.
    # WEIGHT_DECAY = 0.05

    # Extra units in the critic, each the logarithm of a learnt quadratic form. A Keras function gets none.
    # QUADRATIC_UNITS = 4

    # The activation of the critic's hidden layers. It is one of "silu", "relu".
    # CRITIC_ACTIVATION = "silu"

    # Layer normalisation in the actor.
    # ACTOR_LAYER_NORM = True

    # Layer normalisation in the critic.
    # USE_LAYER_NORM = True

    # Batch normalisation in both networks, in place of layer normalisation.
    # USE_BATCH_NORM = False

    # --- PPO, A3C and ACER ---

    # Steps collected for each update: by all agents together for PPO, and by one agent for A3C and ACER.
    # (A3C: 128, ACER: 128)
    # ROLLOUT_STEPS = 2048

    # The weight of the entropy bonus. (A3C: 0.003)
    # ENTROPY_BONUS = 0.01

    # Gradients are clipped to this global norm.
    # MAX_GRAD_NORM = 0.5

    # Lambda of generalised advantage estimation: 0 uses one step, and 1 the whole rollout. (A3C: 0.9)
    # GAE_LAMBDA = 0.95

    # Passes over each rollout.
    # NUM_EPOCHS = 10

    # Clip the probability ratio, or add an adaptive KL penalty. It is one of "clip", "kl".
    # PPO_OBJECTIVE = "clip"

    # The probability ratio is clipped to 1 plus or minus this.
    # CLIP_RANGE = 0.2

    # The KL divergence per update that the penalty aims for.
    # KL_TARGET = 0.01

    # The KL penalty adapts when the divergence is off target by this factor.
    # KL_BAND = 1.5

    # The factor by which the KL penalty adapts.
    # KL_MULTIPLIER = 2.0

    # With the KL penalty, an update stops early at this many times KL_TARGET.
    # KL_STOP = 4.0

    # Give the policy an LSTM.
    # RECURRENT = False

    # Units in the LSTM.
    # LSTM_SIZE = 64

    # Steps in a training sequence, for an LSTM and for ACER's replay.
    # SEQUENCE_LENGTH = 16

    # Replayed batches for each fresh one. 0 learns on-policy only.
    # REPLAY_RATIO = 4.0

    # Steps to collect before replay begins.
    # REPLAY_START = 2000

    # Importance weights are truncated at this.
    # IMPORTANCE_CLIP = 10.0

    # The bound on an update's linearised KL divergence from the average policy. None: no bound.
    # TRUST_REGION = 1.0

    # The decay rate of the average policy network.
    # AVERAGE_DECAY = 0.99


class play_params:
    """With nothing set, plays the best policy of the newest run."""

    # --- Which policy ---

    # The simulator to play on, among whose runs the policy is looked for. None: as in training.
    # ENV = None

    # A run such as "D4PG_2", or "D4PG" for its newest run. None: that of train_params, or else the newest
    # run.
    # ALGO = None

    # Which of the run's policies: "best", "last" or an update count.
    # CKPT = "best"

    # A run's folder, in place of ENV and ALGO.
    # RUN_DIR = None

    # A policy file, in place of all the above.
    # ACTOR_MODEL_DIR = None

    # Play the newest run whose checkpoints are in this folder.
    # CKPT_DIR = None

    # With CKPT_DIR: the checkpoint whose policy is played.
    # CKPT_FILE = None

    # The controller that a policy trained with RESIDUAL corrects. None: the one in train_params.
    # CONTROLLER = None

    # Take the critic from this policy file.
    # CRITIC_MODEL_DIR = None

    # --- Playing ---

    # Overrides the arguments that the policy was evaluated with.
    # ENV_KWARGS = {}

    # Episodes to play.
    # NUM_EPS_PLAY = 1

    # Steps after which an episode is truncated. None: as in training.
    # MAX_EP_LENGTH = None

    # The first episode's seed. Later episodes count up from it.
    # RANDOM_SEED = 0

    # How actions are chosen. It is one of "greedy", "sample", "epsilon-greedy".
    # ACTION_MODE = "greedy"

    # The share of random actions under "epsilon-greedy".
    # EPSILON = 0.05

    # Accept or override each action from the keyboard.
    # STEP_BY_STEP = False

    # Seconds to wait after each step.
    # DELAY = 0.0

    # --- Output ---

    # The folder for recordings, if not the run's videos/. None: record no video.
    # RECORD_DIR = "<run>"

    # The video's format. It is one of "gif", "mp4".
    # RECORD_FORMAT = "gif"

    # Draw D4PG's return distribution beside each frame.
    # SHOW_CRITIC = False

    # Show a live window.
    # RENDER = False

    # Print each step's value, action and probabilities.
    # PRINT_STEPS = False

    # Write each step's observation, action and reward to a CSV file.
    # RECORD_CSV = False

    # Save the stacked frames that the policy sees at this step.
    # SNAPSHOT_STEP = None
