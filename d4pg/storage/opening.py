"""Opening a policy together with a simulator to run it in.

A policy file is made to be handed over, so its private values stay behind in the run's config.json.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d4pg.console import notice
from d4pg.envs import naming
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.files import Json, from_json, lost_in_json, user_path
from d4pg.policy.deployed import needs_controller, refuse_unfit_controller
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import StoredPolicy, policy_file
from d4pg.redaction import expand_home, hide_homes, is_redacted_from, is_withheld, redact_arguments
from d4pg.storage.folder import CONFIG, read_json

_FIELDS_WITH_PATHS = ("env", "env_kwargs", "architecture", "provenance")


def without_private_values(policy: StoredPolicy, shared: Collection[str] | None = None) -> StoredPolicy:
    """The policy as it may be written to a file. `shared` is SHARED_KWARGS."""
    policy = dataclasses.replace(policy, env_kwargs=redact_arguments(policy.env_kwargs, shared))
    return _with_paths_changed(policy, hide_homes)


def with_private_values(policy: StoredPolicy, file: Path) -> StoredPolicy:
    """Restores a policy read from `file`: expands home paths, and takes what is withheld from its run's config.json.

    The run must agree with every argument that the policy shows, so a credential never goes to another plant's address.
    """
    config = read_json(file.resolve().parent.parent / CONFIG)
    run_kwargs = {**config.get("ENV_KWARGS", {}), **config.get("EVAL_ENV_KWARGS", {})}
    if is_redacted_from(policy.env_kwargs, run_kwargs):
        withheld = {name: run_kwargs[name] for name, value in policy.env_kwargs.items() if is_withheld(value)}
        policy = dataclasses.replace(policy, env_kwargs=policy.env_kwargs | withheld)
        if is_withheld(policy.env) and hide_homes(config.get("ENV")) == policy.env:
            policy = dataclasses.replace(policy, env=config["ENV"])
    return _with_paths_changed(policy, expand_home)


def _refuse_withheld(env_kwargs: Json) -> None:
    """Refuses to make a simulator from arguments of which a part was withheld, and names those to give."""
    if names := [name for name, value in env_kwargs.items() if is_withheld(value)]:
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise Refusal(
            f"The policy file lacks the simulator's {', '.join(names)}, since text and credentials are withheld unless "
            f'SHARED_KWARGS lists them in training. Add "ENV_KWARGS={{{example}}}", or use the policy from its own '
            "run's folder."
        )


def _with_paths_changed(policy: StoredPolicy, change: Callable[[Any], Any]) -> StoredPolicy:
    return dataclasses.replace(policy, **{name: change(getattr(policy, name)) for name in _FIELDS_WITH_PATHS})


@dataclass(frozen=True)
class Opened:
    """A policy file that has been read, and what is needed to make its simulator again."""

    stored: StoredPolicy
    file: Path

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Opened":
        file = policy_file(user_path(path))
        return cls(with_private_values(StoredPolicy.read(file), file), file)

    def source(self, env: object, changes: Json, controller: object) -> EnvSource:
        """The environment that the policy was evaluated on, or `env`, with `changes` to its arguments."""
        stored = self.stored
        name, env = self._environment(env)
        same = naming.split(name)[1] == naming.split(stored.env)[1]
        if stored.env_kwargs and not same:
            notice(f"ENV is not the policy's own, so its arguments are left out: {', '.join(stored.env_kwargs)}.")
        kept = {key: value for key, value in stored.env_kwargs.items() if same and key not in changes}
        _refuse_withheld(kept)
        if not callable(env):
            naming.announce(name)
        return EnvSource.pack(name, env, from_json(kept) | changes, controller, from_file=env is None)

    def _environment(self, env: object) -> tuple[str, object]:
        """Its name, and what makes it: a class, a function, a Gymnasium spec, or None to import it by that name."""
        stored = self.stored
        place, attribute = naming.split(stored.env)
        if env is None and place == "__main__":  # a class from a notebook's cell
            found = getattr(sys.modules["__main__"], attribute, None)
            env = found if naming.is_environment_class(found) and found.__module__ == "__main__" else None
        spec = naming.stored_spec(stored.env, stored.provenance) if env in (None, stored.env) and not place else None
        if spec is not None and (env is None or stored.env not in naming.registered()):  # an id that a user registered
            return stored.env, spec
        if env is None:
            return naming.trusted_name(stored.env, stored.provenance, self.file), None
        return naming.canonical_name(env), env

    def base_controller(self, given: object) -> object:
        """The given controller if the policy is a correction to one, and else None. Refuses if one is missing."""
        refuse_unfit_controller(self.stored, given, "CONTROLLER=")
        return given if needs_controller(self.stored) else None

    def preprocessing(self, max_episode_steps: int | None) -> Preprocessing:
        """The policy's own, with another MAX_EP_LENGTH if one is given."""
        trained = self.stored.task.preprocessing
        limit = max_episode_steps or trained.max_episode_steps
        tracking = trained.tracking or ()  # it is settled: with None, the simulator's own would be filled in
        return dataclasses.replace(trained, max_episode_steps=limit, tracking=tracking)

    def env_from(self, train_params: Json) -> object:
        """The params file's ENV if it is the simulator that this policy was trained on, and else None."""
        with contextlib.suppress(Refusal):
            name = naming.canonical_name(train_params.get("ENV"))
            if naming.folder_name(name) == naming.folder_name(self.stored.env):
                return train_params["ENV"]
        return None

    def objects_from(self, train_params: Json) -> Json:
        """The params file's values for the arguments that the policy file lacks: objects, and what was withheld."""
        given = {**(train_params.get("ENV_KWARGS") or {}), **(train_params.get("EVAL_ENV_KWARGS") or {})}
        taken = {
            key: given[key]
            for key, stored in self.stored.env_kwargs.items()
            if key in given and (lost_in_json(given[key]) or is_withheld(stored))
        }
        if withheld := [key for key in taken if is_withheld(self.stored.env_kwargs[key])]:
            notice(f"The policy file lacks the simulator's {', '.join(withheld)}, so the params file's are used.")
        return taken
