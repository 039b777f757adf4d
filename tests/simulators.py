"""Small simulators for the tests. Workers import this file, so it stays free of TensorFlow."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Tracking(gymnasium.Env):
    """The best action is the observation, for a return of 0. Doing nothing gives -4."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, gain=1.0, length=10, render_mode=None):
        self.gain, self.length, self.render_mode = gain, length, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.target = self.np_random.uniform(-0.8, 0.8)
        return self.observe()

    def observe(self):
        return np.array([self.target], np.float32)

    def miss(self, action):
        return abs(action[0] - self.target)

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = float(self.miss(action))
        self.steps += 1
        info = {"miss": miss, "is_success": miss < 0.2, "note": "text", "=cmd": 1}
        return self.draw(), -self.gain * miss, False, self.steps >= self.length, info

    def render(self):
        picture = np.full((40, 60, 3), (250, 120, 10), np.uint8)
        picture[:, int(30 + 30 * self.target)] = (0, 0, 255)
        return picture


class Choosing(Tracking):
    """Name the observation's sign, for a return of 0. Guessing gives -5."""

    action_space = spaces.Discrete(2, start=5)

    def miss(self, action):
        return (action == 6) != (self.target > 0)


class Remembering(Choosing):
    """The sign is shown only at the first step, and counts only at the third. Guessing gives -0.5."""

    def __init__(self):
        super().__init__(length=3)

    def draw(self):
        return super().draw() if self.steps == 0 else np.zeros(1, np.float32)

    def miss(self, action):
        return self.steps == 2 and super().miss(action)


class Pictured(Tracking):
    """The target is where a bright column stands."""

    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def observe(self):
        picture = np.zeros((8, 8, 3), np.uint8)
        picture[:, int((self.target + 0.8) * 5)] = 255
        return picture


class PicturedChoice(Pictured, Choosing):
    action_space = Choosing.action_space


class Disguised(Tracking):
    """Tracking, with odd spaces, units and reward scale. The best return is 0, and doing nothing gives -0.004."""

    observation_space = spaces.Dict(
        plant=spaces.Tuple([spaces.Box(-np.inf, np.inf, (1, 2), np.float64), spaces.Discrete(2, start=-1)]),
        flags=spaces.MultiBinary(2),
    )
    action_space = spaces.Box(np.array([[100.0], [7.0]]), np.array([[300.0], [7.0]]), dtype=np.float64)

    def __init__(self):
        super().__init__(gain=0.001)
        self.buffer = np.zeros((1, 2))

    def observe(self):
        self.buffer[:] = 1e5 + 1000 * abs(self.target), 42
        return {"plant": (self.buffer, -1 if self.target < 0 else 0), "flags": [1, 0]}

    def miss(self, action):
        return abs((action[0, 0] - 200) / 100 - self.target)


class Constant(Tracking):
    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, self.gain, terminated, truncated, info


class Counting(Tracking):
    """Observes its own number and its step count, and is rewarded with the count."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, worker_index=0):
        super().__init__(length=7)
        self.index, self.count = worker_index, 0

    def observe(self):
        return np.array([self.index, self.count], np.float32)

    def step(self, action):
        self.count += 1
        observation, _, terminated, truncated, info = super().step(action)
        return observation, self.count, terminated, truncated, info


def suffer(fault):
    if fault == "raise":
        raise ValueError("the gearbox broke")
    if fault == "exit":
        sys.exit(3)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(1000)


def faulty(faults, discrete=False, once=True, worker_index=0):
    """`faults` lists (worker_index, "step" or "reset", the call's number, what happens)."""

    class Faulty(Choosing if discrete else Tracking):
        calls = {"step": 0, "reset": 0}  # noqa: RUF012

        def strike(self, where):
            self.calls[where] += 1
            for number, (*place, fault) in enumerate(faults):
                marker = Path(f"fault{number}")
                if tuple(place) == (worker_index, where, self.calls[where]) and not (once and marker.exists()):
                    marker.touch()
                    suffer(fault)
                    return fault
            return None

        def reset(self, *, seed=None, options=None):
            observation, info = super().reset(seed=seed)
            return observation * (np.inf if self.strike("reset") else 1), info

        def step(self, action):
            observation, reward, *rest = super().step(action)
            fault = self.strike("step")
            return (
                observation * (np.nan if fault == "observation" else 1),
                np.inf if fault == "reward" else reward,
                *rest,
            )

    return Faulty()


def jittery(discrete=False):
    """Its timing differs from run to run, and nothing else does."""

    class Jittery(Choosing if discrete else Tracking):
        def step(self, action):
            time.sleep(0.01 if os.urandom(1)[0] < 8 else 0)
            return super().step(action)

    return Jittery()


class Jealous(Tracking):
    """Allows one instance in a process, prints, and leaves a note of where it ran."""

    made = False

    def __init__(self, worker_index, note="train"):
        assert not Jealous.made
        Jealous.made = True
        super().__init__()
        self.note = Path(f"instance-{note}-{worker_index}")

    def step(self, action):
        print("chatter")
        self.note.write_text(f"{os.getpid()} {'tensorflow' in sys.modules}")
        return super().step(action)


class Scripted:
    """Has the spaces that it is given, and returns what it is given."""

    def __init__(self, observation_space=None, action_space=None, observation=(0.0,), reward=0.0):
        self.observation_space = Tracking.observation_space if observation_space is None else observation_space
        self.action_space = Tracking.action_space if action_space is None else action_space
        self.observation, self.reward, self.actions = observation, reward, []

    def reset(self, seed=None):
        return self.observation, {}

    def step(self, action):
        self.actions.append(action)
        return self.observation, self.reward, False, False, {}


class Errand:
    """A worker for the launchers' contract. A job is a word, and an argument."""

    def __init__(self, replacements):
        self.replacements = replacements

    def run(self, job, shared):
        word, argument = job
        suffer(word)
        if word == "refuse":
            from d4pg import Refusal

            raise Refusal("no good")
        for _ in range(argument if word == "crawl" else 0):
            time.sleep(0.2)
            yield None
        return argument, shared, self.replacements

    def close(self):
        pass
