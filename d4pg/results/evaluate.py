"""Scoring a stored policy."""

import functools
import json
import math
import statistics
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.acting.episodes import summarise
from d4pg.acting.evaluator import Evaluator
from d4pg.acting.policy import StoredPolicy
from d4pg.config.resolve import available_cores, check_values
from d4pg.config.settings import Settings
from d4pg.console import progress_bar, warn
from d4pg.errors import Refusal
from d4pg.records import Describe, Episode, Evaluate
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Lost, Supervisor

_SETTINGS = ("ENV", "ENV_KWARGS", "MAX_EP_LENGTH", "NUM_AGENTS", "AGENT_TIMEOUT")
_MOST_EPISODES = 1_000_000
_MOST_DEFAULT_WORKERS = 16


def evaluate(policy: str | Path, episodes: int, seed: int, given: dict[str, Any], as_json: bool) -> None:
    result = score(policy, episodes, seed, given)
    if as_json:
        print(json.dumps(result))
        return
    interval = "" if result["ci95"] is None else f" +/- {result['ci95']:.3g} (95% interval)"
    print(f"Mean return {result['mean']:.6g}{interval} over {result['episodes']} episodes, from seed {seed}")
    print(f"Standard deviation {result['std']:.4g}, lowest {result['min']:.6g}, highest {result['max']:.6g}")
    for name, value in result.items():
        if name == "success_rate" or name.startswith("info/"):
            print(f"{name}: {value:.6g}")


def score(policy: str | Path, episodes: int, seed: int, given: dict[str, Any]) -> dict[str, Any]:
    """Episode i has the seed `seed + i`, so the result does not depend on how many workers there are."""
    if not 0 < episodes <= _MOST_EPISODES or not 0 <= seed <= 2**31:
        raise Refusal(f"--episodes must be from 1 to {_MOST_EPISODES:,}, and --seed from 0 to {2**31:,}.")
    given = check_values(Settings, given)
    if others := given.keys() - set(_SETTINGS):
        raise Refusal(f"{', '.join(sorted(others))} cannot be set here. Evaluation takes {', '.join(_SETTINGS)}.")
    played = _play(StoredPolicy.read(policy), range(seed, seed + episodes), given)
    if spoilt := sum(episode.ending == "non_finite" for episode in played):
        warn(f"{spoilt} episodes gave a non-finite number. Each counts with the return that it had by then.")
    returns = np.array([episode.total_reward for episode in played])
    spread = float(returns.std(ddof=1)) if episodes > 1 else 0.0
    half_width = student_t_975(episodes - 1) * spread / math.sqrt(episodes) if episodes > 1 else None
    means = summarise(played)
    result = {"mean": means.pop("return"), "std": spread, "ci95": half_width, "episodes": episodes, "seed": seed}
    return result | {"min": returns.min(), "max": returns.max(), **means}


def student_t_975(freedom: int) -> float:
    """The 97.5% point of Student's t: exact for 1 and 2, and within 0.2% by Fisher's expansion after that."""
    if freedom <= 2:
        return math.tan(math.pi * 0.475) if freedom == 1 else 0.95 * math.sqrt(2 / (1 - 0.95**2))
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def _play(stored: StoredPolicy, seeds: range, given: dict[str, Any]) -> list[Episode]:
    source = stored.source(given.get("ENV"), given.get("ENV_KWARGS"))
    controls = stored.controls(given.get("MAX_EP_LENGTH"))
    count = min(given.get("NUM_AGENTS") or min(available_cores(), _MOST_DEFAULT_WORKERS), len(seeds))

    def recipe(index: int, replacements: int) -> Any:
        return functools.partial(Evaluator, source, controls, stored.discount, index)

    recipes: dict[str, Any] = {f"worker {index}": functools.partial(recipe, index) for index in range(count)}
    waiting, played = deque(Evaluate((seed,), stored.task.action_space) for seed in seeds), dict[int, Episode]()
    with Supervisor(ProcessLauncher(), recipes, given.get("AGENT_TIMEOUT", Settings.AGENT_TIMEOUT)) as supervisor:
        tasks = supervisor.ask(Describe(), [list(recipes)])
        assert tasks is not None
        stored.refuse_unfit(tasks[0])
        with progress_bar(total=len(seeds), unit="episode") as bar:
            while len(played) < len(seeds):
                for name in recipes:
                    while waiting and supervisor.has_room(name, 2):
                        supervisor.send(name, waiting.popleft(), stored.network)
                for event in supervisor.poll(0.1):
                    if isinstance(event, Lost):
                        waiting.extend(event.jobs)
                    else:
                        supervisor.forgive(event.name)
                        played[event.job.seeds[0]] = event.result.episodes[0]
                        bar.update()
    return [played[seed] for seed in seeds]
