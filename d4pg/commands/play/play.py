"""Playing a saved policy: choosing each action, by the action mode or by what the user types, and showing it."""

import contextlib
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from d4pg.acting import evaluator
from d4pg.acting.actors import LawActor
from d4pg.acting.evaluator import finish, take_warnings
from d4pg.acting.jobs import Episode
from d4pg.acting.runner import Step
from d4pg.commands.play.finding import SHIPPED, find_policy
from d4pg.commands.play.recording import Estimate, Recording
from d4pg.config.settings import IN_RUN_DIR, PlaySettings
from d4pg.config.values import check_values
from d4pg.console import notice, say, warn
from d4pg.envs.simulator import Scenario, Simulators
from d4pg.envs.source import has_display
from d4pg.errors import Refusal
from d4pg.files import Json, user_path
from d4pg.policy.graph import softmax
from d4pg.policy.network import Network
from d4pg.policy.spaces import Discrete
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.folder import POLICIES
from d4pg.storage.opening import Opened

_WHICH_POLICY = ("ACTOR_MODEL_DIR", "RUN_DIR")


def play(train_params: Json, play_params: Json, typed: Json) -> None:
    """Plays and records episodes. The arguments are a params file's two classes, and the command line's settings."""
    settings = _settings(train_params, play_params, typed)
    file = find_policy(settings, train_params.get("ALGO"))
    opened = Opened.of(file)
    stored = opened.stored
    preprocessing = opened.preprocessing(settings.MAX_EP_LENGTH)
    critic = _critic(settings, stored)
    _refuse_unfit_options(settings, stored)
    say(f"Playing {file}")
    env = settings.ENV if typed.get("ENV") is not None else opened.env_from({"ENV": settings.ENV})
    controller = opened.base_controller(settings.CONTROLLER or train_params.get("CONTROLLER"))
    source = opened.source(env, opened.objects_from(train_params) | settings.ENV_KWARGS, controller)
    here = Path.cwd()  # which a simulator may change
    folder = here / _record_folder(settings, file)
    draws = settings.RECORD_DIR is not None or settings.RENDER
    simulators = source.make(preprocessing, render_mode="rgb_array" if draws else None)
    with contextlib.closing(simulators):
        stored.refuse_unfit(simulators.task)
        for text in simulators.task.period_warnings(stored.task):
            warn(text)
        simulators.act_as_trained_for(stored.task.action_space)
        fps = simulators.envs[0].fps / preprocessing.action_repeat
        recording = Recording(settings, stored, folder, file.stem.replace(".", "_"), fps)
        window = Window(stored.env, fps) if settings.RENDER else None
        with contextlib.closing(recording):
            _Playback(settings, simulators, stored.network, critic, recording, window).run()
    for path in recording.files:
        print(f"Wrote {path.relative_to(here) if path.is_relative_to(here) else path}")


def _settings(train_params: Json, play_params: Json, typed: Json) -> PlaySettings:
    inherited = {name: train_params[name] for name in ("ENV", "RUN_DIR") if train_params.get(name) is not None}
    values = inherited
    for given in (play_params, typed):
        layer = check_values(PlaySettings, given)
        # A later way of naming the policy replaces an earlier one.
        renames = any(layer.get(name) is not None for name in ("ALGO", *_WHICH_POLICY))
        renames |= given is typed and layer.get("ENV") not in (None, values.get("ENV"))
        values = {name: value for name, value in values.items() if not (renames and name in _WHICH_POLICY)}
        values |= {name: value for name, value in layer.items() if value is not None or name != "ENV"}
    return PlaySettings(**check_values(PlaySettings, values))


def _critic(settings: PlaySettings, stored: StoredPolicy) -> Network:
    if settings.CRITIC_MODEL_DIR is None:
        return stored.network
    other = StoredPolicy.read(settings.CRITIC_MODEL_DIR)
    if not other.task.fits(stored.task) or other.network.deterministic != stored.network.deterministic:
        raise Refusal("CRITIC_MODEL_DIR is for another task or algorithm. Give a policy file of the same kind.")
    return other.network


def _refuse_unfit_options(settings: PlaySettings, stored: StoredPolicy) -> None:
    if settings.SNAPSHOT_STEP is not None and not stored.task.observer.cameras:
        raise Refusal("SNAPSHOT_STEP needs a policy that sees images. Use RECORD_CSV for this one's observations.")
    if settings.RENDER and not has_display():
        raise Refusal("RENDER needs a display, and there is none. Remove it: a GIF is recorded all the same.")
    if settings.ACTION_MODE == "sample" and stored.network.deterministic:
        notice('This policy is deterministic, so ACTION_MODE="sample" plays as "greedy" does.')


def _record_folder(settings: PlaySettings, file: Path) -> Path:
    if settings.RECORD_DIR not in (None, IN_RUN_DIR):
        return user_path(str(settings.RECORD_DIR))
    if file.parent == SHIPPED:
        return Path("data", file.stem, "videos")
    return file.parent.parent / "videos" if file.parent.name == POLICIES else Path("videos")


class Quit(Exception):
    """The user closed the window, or typed q."""


class Window:
    """Shows RGB frames, at most `fps` a second."""

    def __init__(self, title: str, fps: float) -> None:
        import pygame

        self._fps = fps
        self._clock = pygame.time.Clock()
        pygame.display.init()
        pygame.display.set_caption(title)

    def show(self, frame: np.ndarray) -> bool:
        """Draws an RGB frame, [height, width, 3]. Returns False once the user has closed the window."""
        import pygame

        size = frame.shape[1::-1]
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
        pygame.surfarray.blit_array(screen, frame.swapaxes(0, 1))
        pygame.display.flip()
        self._clock.tick(self._fps)
        return not any(event.type == pygame.QUIT for event in pygame.event.get())


class _Playback:
    """Plays the episodes, and hands each step to the window and the recording."""

    def __init__(
        self,
        settings: PlaySettings,
        simulators: Simulators,
        network: Network,
        critic: Network,
        recording: Recording,
        window: Window | None,
    ) -> None:
        self._settings = settings
        self._simulators = simulators
        self._recording = recording
        self._window = window
        self._steering = Steering(settings, network, critic, self._before_acting)
        self._draws = recording.wants_frames or window is not None
        self._frame: np.ndarray | None = None  # from before the latest action

    def run(self) -> None:
        played = []
        for number in range(1, self._settings.NUM_EPS_PLAY + 1):
            episode = self._play(number)
            for text in take_warnings(self._simulators, "play"):
                warn(text)
            score = f", score {episode.info['score']:g}" if "score" in episode.info else ""
            ending = episode.ending.replace("_", " ")
            print(
                f"Episode {number}: return {episode.total_reward:.6g}{score}, {episode.steps} steps ({ending})",
                flush=True,
            )
            if episode.ending == "quit":
                break
            played.append(episode)
        if failed := sum(episode.failed for episode in played):
            print(f"No mean return: {failed} of {len(played)} episodes gave a number that is not finite")
        elif len(played) > 1:
            print(f"Mean return {np.mean([each.total_reward for each in played]):.6g} over {len(played)} episodes")

    def _play(self, number: int) -> Episode:
        self._number = number
        self._so_far = Episode(ending="quit")
        scenario = Scenario(self._settings.RANDOM_SEED + number - 1)
        try:
            (episode,) = finish(evaluator.play(self._simulators, self._steering, [scenario], watch=self._after_step))
        except Quit:
            episode = self._so_far
        goes_on = episode.steps > 0 and episode.ending != "terminated"
        self._recording.end_episode(self._steering.value_of_latest() if goes_on and self._settings.SHOW_CRITIC else 0.0)
        return episode

    def _before_acting(self, step: int, observation: np.ndarray) -> None:
        self._frame = self._render()
        self._recording.snapshot((self._number, step), observation)
        if self._window and self._frame is not None and not self._window.show(self._frame):
            raise Quit

    def _after_step(self, step: Step) -> None:
        if step.valid[0]:
            numbers = self._simulators.actions.to_numbers(step.applied)[0]
            place = (self._number, self._so_far.steps)
            self._recording.add(place, self._frame, step, numbers, self._steering.estimate)
            self._so_far.steps += 1
            self._so_far.total_reward += float(step.rewards[0])
        time.sleep(self._settings.DELAY)

    def _render(self) -> np.ndarray | None:
        if not self._draws:
            return None
        try:
            if (frame := self._simulators.envs[0].picture()) is not None:
                return frame
            notice('The environment draws no picture under render_mode="rgb_array", so its signals are drawn instead.')
        except Exception:
            warn(f"Playing on without pictures, because render() failed:\n{traceback.format_exc().rstrip()}")
        self._draws = False
        return None


class Steering(LawActor):
    """Acts for one simulator. `estimate` is the critic's, of the latest action.

    Args:
        critic: the network whose critic is shown, which may come from another file.
        before_acting: is called with each step's number and observation, before its action is chosen.
    """

    def __init__(
        self,
        settings: PlaySettings,
        network: Network,
        critic: Network,
        before_acting: Callable[[int, np.ndarray], None],
    ) -> None:
        self._settings = settings
        self._network = network
        self._critic = critic
        self._before_acting = before_acting
        self._rng = np.random.default_rng(settings.RANDOM_SEED)

    def start(self, columns: np.ndarray, positions: np.ndarray) -> None:
        super().start(columns, positions)
        self._memory = self._network.blank_memory(1)
        self._critic_memory = self._critic.blank_memory(1)
        self._step = 0

    def choose(self, observations: np.ndarray) -> np.ndarray:
        self._outputs, self._critic_features = self._run_networks(observations)
        mode = self._settings.ACTION_MODE
        network = self._network
        if mode == "epsilon-greedy" and self._rng.random() < self._settings.EPSILON:
            return self.simulators.actions.random(observations, self._rng)
        return network.sample(self._outputs, self._rng) if mode == "sample" else network.greedy(self._outputs)

    def act(self, columns: np.ndarray) -> None:
        self._before_acting(self._step, self.observations[0])
        super().act(columns)
        self.estimate = self._estimate()
        if self._settings.PRINT_STEPS or self._settings.STEP_BY_STEP:
            self._print_step()
        if self._settings.STEP_BY_STEP and (typed := self._ask()) is not None:
            self.applied = typed
            self.actions = self.simulators.actions.asking_for(typed, self.observations)
            self.law.override(typed)
            self.estimate = self._estimate()
        self._step += 1

    def value_of_latest(self) -> float:
        """The critic's value of the latest observation, on which no action was taken."""
        outputs, features = self._run_networks(self.observations)
        return float(self._critic.value(features, self.observations, self._network.greedy(outputs))[0])

    def _run_networks(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actor's outputs, and the critic's features: a critic from another file has its own normaliser."""
        features, self._memory = self._network.features(observations, self._memory)
        critic_features, self._critic_memory = self._critic.features(observations, self._critic_memory)
        return self._network.outputs(features, observations), critic_features

    def _estimate(self) -> Estimate:
        inputs = (self._critic_features, self.observations, self.actions)
        distribution = self._critic.return_distribution(*inputs) if self._settings.SHOW_CRITIC else None
        if self._settings.SHOW_CRITIC and distribution is None:
            raise Refusal("SHOW_CRITIC needs a categorical or quantile critic, and this policy has none. Remove it.")
        if self._critic.critic is None:
            return Estimate()
        return Estimate(float(self._critic.value(*inputs)[0]), distribution)

    def _print_step(self) -> None:
        actions = self.simulators.actions
        numbers = actions.to_numbers(self.applied)[0]
        value = "" if self.estimate.value is None else f"value {self.estimate.value:.4g}, "
        line = f"step {self._step}: {value}action {_as_text(numbers[0] if actions.is_one_choice else numbers)}"
        if actions.is_one_choice and not self._network.deterministic:
            line += f", probabilities {_as_text(softmax(self._outputs))}"
        print(line, flush=True)

    def _ask(self) -> np.ndarray | None:
        """The action that the user types, from -1 to 1 or one-hot, or None if they accept the policy's."""
        actions = self.simulators.actions
        space = self.simulators.actions.space
        allowed = actions.allowed(self.observations)
        while True:
            try:
                answer = input("Enter accepts, an action overrides, q quits: ").strip().lower()
            except EOFError:
                raise Quit from None
            if answer in ("q", "quit"):
                raise Quit
            if not answer:
                return None
            with contextlib.suppress(ValueError):
                numbers = np.array([answer.strip("[]()").replace(",", " ").split()], float).reshape(1, actions.numbers)
                if actions.contains(numbers).all() and not actions.from_numbers(numbers)[~allowed].any():
                    return actions.from_numbers(numbers)
            form = str(space)
            if isinstance(space, Discrete) and actions.is_one_choice:
                form = f"a whole number from {space.starts[0]} to {space.starts[0] + actions.size - 1}"
            print(f"An action is {form}{'' if allowed.all() else ', and not masked'}.")


def _as_text(values: np.ndarray) -> str:
    text = " ".join(f"{value:.4g}" for value in np.ravel(values))
    return f"[{text}]" if np.ndim(values) else text
