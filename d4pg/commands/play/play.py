"""Playing a saved policy."""

import contextlib
import time
import traceback
from pathlib import Path

import numpy as np

from d4pg.acting import episodes
from d4pg.acting.episodes import finish, take_warnings
from d4pg.acting.jobs import Episode
from d4pg.acting.runner import Step
from d4pg.commands.play.finding import SHIPPED, find_policy
from d4pg.commands.play.recording import Recording
from d4pg.commands.play.steering import Quit, Steering
from d4pg.commands.play.window import Window
from d4pg.config.settings import IN_RUN_DIR, PlaySettings
from d4pg.config.values import check_values
from d4pg.console import notice, say, warn
from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import Simulators
from d4pg.envs.source import has_display
from d4pg.errors import Refusal
from d4pg.files import Json, user_path
from d4pg.policy.network import Network
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.folder import POLICIES
from d4pg.storage.opening import Opened

_WHICH_POLICY = ("ACTOR_MODEL_DIR", "RUN_DIR")


def play(train_params: Json, play_params: Json, typed: Json) -> None:
    """Plays and records episodes. The arguments are a params file's two classes, and the command line's settings."""
    settings = _settings(train_params, play_params, typed)
    algo = train_params.get("ALGO")
    file = find_policy(settings, algo if isinstance(algo, str) else None)
    opened = Opened.of(file)
    stored, preprocessing = opened.stored, opened.preprocessing(settings.MAX_EP_LENGTH)
    critic = _critic(settings, stored)
    _refuse_unfit_options(settings, stored)
    say(f"Playing {file}")
    env = settings.ENV if typed.get("ENV") is not None else opened.env_from({"ENV": settings.ENV})
    controller = opened.base_controller(settings.CONTROLLER or train_params.get("CONTROLLER"))
    source = opened.source(env, opened.objects_from(train_params) | settings.ENV_KWARGS, controller)
    here = Path.cwd()  # which a simulator may change
    folder, draws = here / _record_folder(settings, file), settings.RECORD_DIR is not None or settings.RENDER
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
    if settings.SHOW_CRITIC and stored.network.support is None:
        raise Refusal(f"SHOW_CRITIC draws D4PG's distribution, and this policy is {stored.algo}'s. Use PRINT_STEPS.")
    if settings.SNAPSHOT_STEP is not None and not stored.task.observer.cameras:
        raise Refusal("SNAPSHOT_STEP needs a policy that sees images. Use RECORD_CSV for this one's observations.")
    if settings.RENDER and not has_display():
        raise Refusal("RENDER needs a display, and there is none. Remove it: a GIF is recorded all the same.")
    if settings.ACTION_MODE == "sample" and stored.network.deterministic:
        notice('D4PG\'s policy is deterministic, so ACTION_MODE="sample" plays as "greedy" does.')


def _record_folder(settings: PlaySettings, file: Path) -> Path:
    if settings.RECORD_DIR not in (None, IN_RUN_DIR):
        return user_path(str(settings.RECORD_DIR))
    if file.parent == SHIPPED:
        return Path("data", file.stem, "videos")
    return file.parent.parent / "videos" if file.parent.name == POLICIES else Path("videos")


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
        self._settings, self._simulators, self._recording, self._window = settings, simulators, recording, window
        self._steering, self._support = Steering(settings, network, critic, self._before_acting), critic.support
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
        self._number, self._so_far = number, Episode(ending="quit")
        scenario = Scenario(self._settings.RANDOM_SEED + number - 1)
        try:
            (episode,) = finish(episodes.play(self._simulators, self._steering, [scenario], watch=self._after_step))
        except Quit:
            episode = self._so_far
        goes_on = episode.steps > 0 and episode.ending != "terminated"
        self._recording.end_episode(self._support, self._steering.value_of_latest() if goes_on else 0.0)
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
